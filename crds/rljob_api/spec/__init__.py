"""The manifest. These models are the one source of the CRD, the field reference and every validation message."""

from rljob_api.spec.job import RLJob, RLJobSpec

__all__ = ["RLJob", "RLJobSpec"]
