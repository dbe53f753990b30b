"""Package-wide limits."""

from dataclasses import dataclass


class MemoryBudgetError(MemoryError, ValueError):
    """Work was refused before it started, because it would not fit `settings.memory_budget`."""


@dataclass(slots=True)
class Settings:
    """Limits that a user may change, as `cellferry.settings`."""

    memory_budget: float = 4 * 2**30
    """Bytes that one dense cells × cells or cells × genes array may take."""
    near_linear_above: float = 30_000**2
    """The pairs of points past which an entropic solve on the CPU keeps only a sample of them. inf keeps all."""

    def require_memory(self, n_bytes: float, what: str, remedy: str) -> None:
        """Refuse `what` if it needs more than the budget."""
        if n_bytes > self.memory_budget:
            raise MemoryBudgetError(
                f"{what} needs {n_bytes / 2**30:.3g} GiB, past the memory budget of {self.memory_budget / 2**30:.3g} "
                f"GiB. {remedy}, or raise cellferry.settings.memory_budget."
            )


settings = Settings()
