"""From data rows to scored samples."""
