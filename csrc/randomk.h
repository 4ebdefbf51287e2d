// The values at k positions that both ends draw alike.

bool encode_randomk(const Format& format, const Input& in, Header& header, uint8_t* body,
                    Workspace& work) {
  const size_t n = format.n, k = format.k;
  uint32_t* const indices = work.indices.get(k);
  float* const values = work.values.get(k + 1);
  Positions(format.key, header.round, n, k).write(indices);

  // A stretch at a time, so that the values are picked while they are in the cache.
  constexpr size_t kStretch = 4096;
  float* const residual = in.residual;
  float stretch[kStretch];
  const Source source(in, residual);
  Ints largest{};
  size_t j = 0;
  BPS_FOR_GROUPS(n, {
    const Group x = source.take(i, count);
    BPS_EACH(v) largest = larger(largest, keys_of(x.at[v]));
    store(stretch, Type::float32, i % kStretch, kGroup, x);
    if (const size_t stop = i + count; stop % kStretch == 0 || stop == n) {
      for (; j < k && indices[j] < stop; ++j) values[j] = stretch[indices[j] % kStretch];
    }
  })
  if (largest_lane(largest) >= kInfinityBits) return false;
  encode_sparse(format, values, indices, residual, header, body, work);
  return true;
}
