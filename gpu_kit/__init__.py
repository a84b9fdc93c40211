"""Tests and measures the GPU's path on a machine that has torch, no network and a few minutes. See docs/testing.md."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
KIT = ROOT / ".gpu-kit"
