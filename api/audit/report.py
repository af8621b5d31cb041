"""The result of an audit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One check.

    Attributes:
        name: What was checked.
        passed: Whether it held.
        detail: What was run and seen.
        smallest_bias: For a statistical check, the smallest error in a probability that it would
            have caught 19 times in 20.
        is_advice: Whether it found something that costs speed alone, which fails no audit.
    """

    name: str
    passed: bool
    detail: str
    smallest_bias: float | None = None
    is_advice: bool = False

    def __str__(self) -> str:
        verdict = "SLOW" if self.is_advice else "pass" if self.passed else "FAIL"
        line = f"{verdict}  {self.name}: {self.detail}"
        if self.smallest_bias is None:
            return line
        return f"{line}; the smallest bias it could have seen is {self.smallest_bias:.3f}"


@dataclass(frozen=True)
class AuditReport:
    """All of an audit's checks. It prints as one line for each.

    Attributes:
        findings: The checks, in the order they ran.
        false_alarm_rate: At most this share of audits of exact code fail.
    """

    findings: list[Finding]
    false_alarm_rate: float

    @property
    def passed(self) -> bool:
        """Whether every check held."""
        return all(finding.passed for finding in self.findings)

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        summary = f"The audit {verdict}. Its false-alarm rate is at most {self.false_alarm_rate:g}."
        return "\n".join([*map(str, self.findings), summary])
