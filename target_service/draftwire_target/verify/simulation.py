"""Simulated acceptance: measures a deployment as if its drafter had a given acceptance length."""

import logging
import random

logger = logging.getLogger(__name__)


class SimulatedAcceptance:
    """`length` is the mean number of tokens per round, the bonus token included."""

    def __init__(self, length: float) -> None:
        logger.warning(
            "simulating %g tokens a round: draft tokens are accepted unchecked, so the text is not "
            "the model's",
            length,
        )
        self._length = length
        self._random = random.Random(0)

    def draw_depth(self) -> int:
        """Draws how many draft tokens every sequence of one pass accepts."""
        whole, fraction = divmod(self._length, 1)
        return int(whole) - 1 + (self._random.random() < fraction)
