"""Checks that speculation changes nothing: on your own models, or on your own verifier."""

from specstep.audit.llm import audit_llm
from specstep.audit.report import AuditReport, Finding
from specstep.audit.verifier import audit_verifier

__all__ = ["AuditReport", "Finding", "audit_llm", "audit_verifier"]
