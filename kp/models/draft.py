"""DeepSeek's multi-token prediction layer, which guesses the token after the next."""

from kp.models.layer import Layer
from kp.models.weights import Weights
from kp.ops import Stage, Tensor
from kp.program import Program


class Draft:
    """Its cache at a position is of the model's state there and the token that follows.

    The checkpoint's copies of the embedding and the head beside it equal the model's, and are not read.
    """

    def __init__(self, weights: Weights, hidden: int, layer: Layer) -> None:
        self.token_gain, self.state_gain, self.final_gain = (
            weights.weight(name, hidden) for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self.join = weights.weight("eh_proj", hidden, 2 * hidden)
        self.layer = layer

    def emit(self, p: Program, state: Tensor) -> None:
        """`state` is the model's, after its last norm. A draft step leaves its own there, for the next."""
        hidden, epsilon = state.width, self.layer.epsilon
        with p.staged(Stage.BOTH):
            pair = p.new(2 * hidden, state.buffer.rows, state.buffer.home)
            p.normalise(p.embed_following(), self.token_gain, epsilon, pair.columns(0, hidden))
            p.normalise(state, self.state_gain, epsilon, pair.columns(hidden, 2 * hidden), by_source=True)
            residual = p.host_linear("draft join", pair, [self.join])
            stored = self.layer.store(p, residual)
        with p.staged(Stage.DRAFT):
            self.layer.finish(p, stored, residual)
            p.normalise(residual, self.final_gain, epsilon, state)
            p.sample_again(p.norm(p.outputs_of(residual), self.final_gain, epsilon))
