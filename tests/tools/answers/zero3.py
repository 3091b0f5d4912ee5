import contextlib


class DataParallel:
    @contextlib.contextmanager
    def weights_of(self, layer):
        self._upcoming.popleft()
        following = self._upcoming[0] if self._upcoming else layer
        for bucket in self._buckets_of[layer] + self._buckets_of[following]:
            bucket.start_gather()
        for bucket in self._buckets_of[layer]:
            bucket.wait()
        yield
        if following is not layer or not self._upcoming:
            for bucket in self._buckets_of[layer]:
                bucket.release()


class Bucket:
    def start_gather(self):
        if self.is_gathered:
            return
        self.is_gathered = True
        self.weights.untyped_storage().resize_(self.weights.nbytes)
        self.weights[self.sharers.rank].copy_(self.my_weights)
        self._pending.append(self.sharers.start_all_gather(self.weights))

    def release(self):
        self.weights.untyped_storage().resize_(0)
        self.is_gathered = False
