import torch.nn.functional as F

from parallel import all_gather, reduce_scatter


def column_linear(x, weight):
    return F.linear(x, weight)


def row_linear(x, weight):
    return x @ weight


class SwiGLU:
    def activation(self, gate, up):
        return gate * gate.sigmoid() * up

    def hidden(self, x):
        return self.activation(column_linear(x, self.gate), column_linear(x, self.up))

    def forward(self, x):
        return row_linear(self.hidden(x), self.down)


class FeedForward:
    def forward(self, x, batch):
        return reduce_scatter(SwiGLU.forward(self, all_gather(x, self.tp, 1)), self.tp, 1)
