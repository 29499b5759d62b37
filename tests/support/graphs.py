"""A stand-in for CUDA graphs, which runs a step again over the same static buffers."""

from torch.utils._pytree import tree_leaves


class Capture:
    def __init__(self):
        self.failure = lambda kind, rows: None
        self.replayed = []

    def __call__(self, step):
        kind, batch = step.args[-2:]
        if error := self.failure(kind, len(batch.token_ids)):
            raise error
        outputs = step()

        def replay():
            self.replayed.append((kind, len(batch.token_ids)))
            for static, fresh in zip(tree_leaves(outputs), tree_leaves(step()), strict=True):
                static.copy_(fresh)
            return outputs

        return replay
