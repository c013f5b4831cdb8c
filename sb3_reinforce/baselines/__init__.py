"""Baselines: what is subtracted from the returns to reduce the gradient's variance."""

from sb3_reinforce.baselines.averages import MeanBaseline, OptimalBaseline, TimeBaseline
from sb3_reinforce.baselines.base import Baseline, NoBaseline
from sb3_reinforce.baselines.in_batch import GreedyBaseline, LeaveOneOutBaseline, RemainingRewardBaseline
from sb3_reinforce.baselines.linear import LinearBaseline
from sb3_reinforce.baselines.value import ValueBaseline

__all__ = ["BASELINES", "Baseline", "ValueBaseline"]

BASELINES: dict[str | None, type[Baseline]] = {
    None: NoBaseline,
    "mean": MeanBaseline,
    "time": TimeBaseline,
    "linear": LinearBaseline,
    "value": ValueBaseline,
    "leave_one_out": LeaveOneOutBaseline,
    "optimal": OptimalBaseline,
    "greedy": GreedyBaseline,
    "remaining_reward": RemainingRewardBaseline,
}
