import torch


class Trainer:
    def _count(self, sequences, counts, size):
        scored = real = 0
        for row in range(len(counts)):
            if counts[row]:
                scored += int(sequences.scored[row].sum())
                real += int((sequences.windows[row, :-1] >= 0).sum())
        totals = self.ranks.sum(torch.tensor([scored, real]))
        return (totals // (self.ranks.size // self.mesh.dp.size)).tolist()


class Batch:
    def add_loss(self, name, values, weight=1.0, *, scored=False):
        scale = self.per_target if scored else self.per_position
        self.report(name, (values * self.real).sum() * scale, weight)
