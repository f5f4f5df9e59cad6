"""Errors of our own."""


class DivergenceError(ValueError):
    """Training produced a NaN or an infinity. It is raised before that reaches the weights.

    It is a ``ValueError`` because the Zoo's tuner then prunes the trial and goes on with the study.
    """

    def __init__(self, what: str = "a number") -> None:
        super().__init__(what)

    def __str__(self) -> str:
        return (
            f"Training diverged: {self.args[0]} is NaN or infinite. The model keeps the weights it had before this step. "
            "Lower learning_rate and value_learning_rate, or raise penalty_coef or kl_coef."
        )


class MissingCodeError(ValueError):
    """A saved model needs a function or class that cannot run here. Pass it to ``load`` in ``custom_objects``."""
