// How the warp that claims tiles hands them to the other warps of its block.
#pragma once
#include "common/scheduler.cuh"
#include "sm90/cluster.cuh"

struct Claims {
  Buffers<PeerMailbox<int, 1>, CLUSTERED> mailbox;

  // The peer sends 0: a mailbox keeps in step only if both use it.
  DEV int share(u32 step, int claimed) {
    if constexpr (CLUSTERED) {
      mailbox[0].invite();
      mailbox[0].send(step, [&](int) { return claimed; });
      mailbox[0].receive(step, [&](int, int peers) { claimed += uniform(peers); });
    }
    return claimed;
  }
};

// Readers look at a tile in place, which spares their registers, and say when they are done with it.
struct TileQueue {
  static constexpr int DEPTH = 4;
  Pipeline<DEPTH> pipeline;
  Tile tiles[DEPTH];
  Claims claims;

  DEV void init(int reading_warps) {
    pipeline.init(LANES, LANES * reading_warps);
    if constexpr (CLUSTERED) claims.mailbox[0].init();
  }
  DEV Tile& post(u32 round, const Tile& tile) {
    Tile& slot = tiles[pipeline.reserve(round)];
    if (lane() == 0) slot = tile;
    pipeline.publish(round);
    return take(round);  // the other lanes must wait for lane 0's write too
  }
  DEV void close(u32 round) { post(round, Tile{}); }
  DEV Tile& take(u32 round) { return tiles[pipeline.acquire(round)]; }
  DEV const Tile& taken(u32 round) const { return tiles[pipeline.stage(round)]; }
  DEV void done(u32 round) { pipeline.release_after_reads(round); }

  template <class Visit> DEV void for_each(Visit visit) {
    for (u32 round = 0;; done(round++)) {
      Tile& tile = take(round);
      if (tile.blocks == 0) return;
      visit(tile, round);
    }
  }
};

// Claims a forward pass's tiles of ROWS queries, finds their blocks of keys, and queues each before it visits it.
template <int ROWS, int KEYS, int ALIGNMENT, class Visit>
DEV void queue_query_tiles(const Schedule& schedule, const Mask& mask, bool disordered, TileQueue& queue, Visit visit) {
  Scheduler<ROWS, false, Claims> scheduler{schedule, mask, queue.claims, disordered};
  u32 round = 0;
  for (Tile tile; scheduler.next(tile); round++) {
    schedule.find_keys<ROWS, KEYS, ALIGNMENT>(tile, mask);
    visit(queue.post(round, tile));
  }
  queue.close(round);
}
