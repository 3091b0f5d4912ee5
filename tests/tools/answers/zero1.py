from parallel import Share


class DataParallel:
    def squared_norm(self):
        """Every copy counts, for its fraction."""
        return [x / bucket.copies.size for bucket in self.buckets for x in bucket.squares()]

    def clip(self, norm, limit):
        for bucket in self.buckets:
            bucket.my_grads *= min(1, limit / (norm + 1e-6)) if limit else 1


class Bucket:
    def _share_of(self, shard):
        place, first = self._places[shard], self.sharers.rank * len(self.my_weights)
        mine = slice(max(place.start - first, 0), max(place.stop - first, 0))
        start = shard.start + max(first - place.start, 0)
        return Share(shard, start, self.my_weights[mine], self.my_grads[mine])

    def squares(self):
        return [self.my_grads.dot(self.my_grads)]
