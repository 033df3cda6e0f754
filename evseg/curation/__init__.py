"""Steps that improve a dataset: which images to label next, and which labels to check."""

from evseg.curation.assignment import assign_audit_models
from evseg.curation.audit import AuditWorkflow
from evseg.curation.selection import SelectionWorkflow

__all__ = ["AuditWorkflow", "SelectionWorkflow", "assign_audit_models"]
