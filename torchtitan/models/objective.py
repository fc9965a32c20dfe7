# TRANSITIONAL
from torchtitan.models.head import OBJECTIVE_TERMS, Objective, register_loss

__all__ = ["OBJECTIVE_TERMS", "Objective", "register_loss"]
