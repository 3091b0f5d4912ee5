class DataParallel:
    def after_backward(self, layer):
        for bucket in self._buckets_of[layer]:
            self._backwards_left[bucket] -= 1
            if not self._backwards_left[bucket]:
                bucket.start_sum_over_copies()

    def finish_sums(self):
        for bucket in self.buckets:
            bucket.wait()


class Bucket:
    def start_sum_over_copies(self):
        self._pending.append(self.copies.start_all_reduce(self.my_grads))
