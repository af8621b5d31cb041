"""Why an executor's models cannot run for now."""

from dataclasses import dataclass, field

from specstep.models.offload import Offload


@dataclass
class Pause:
    """What commands have left to be undone before the next step. It is true if there is any.

    Attributes:
        offload: The memory that was given back, while the models sleep.
        unwritten: The role and name of each tensor of an update that failed while it was written.
    """

    offload: Offload | None = None
    unwritten: set[tuple[str, str]] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.offload or self.unwritten)

    def __str__(self) -> str:
        if self.offload:
            return "this LLM is asleep; call wake_up"
        role, name = min(self.unwritten, default=("", ""))
        return (
            f"update_weights failed while it wrote; give it those {len(self.unwritten)} tensors "
            f"again, such as the {role}'s {name}"
        )
