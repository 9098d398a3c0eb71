#include "collectives/algorithms/ring.h"

#include <array>

namespace hvd {
namespace {

// Steps 0 to n - 2 are the reducing lap and the next n - 1 the gathering lap. At each, a member
// passes on what it received at the one before. A *track* carries one segment of every chunk
// through the steps; while one track waits or reduces, the transfers of the others are in flight.
class Ring {
 public:
  Ring(Group& group, Memory& memory, const RingOrder& order, std::span<const Pieces> chunks,
       const Reduction& reduction, Form inputs)
      : group_(group),
        memory_(memory),
        order_(order),
        chunks_(chunks),
        reduction_(reduction),
        inputs_(inputs) {}

  int lap() const { return order_.size() - 1; }

  void run(int first_step, int end_step) {
    std::array<Track, Memory::kWindow> tracks;
    for (std::size_t i = 0; i < tracks.size(); ++i) {
      tracks[i].free = memory_.scratch(2 * i);
      tracks[i].busy = memory_.scratch((2 * i) + 1);
    }
    const std::size_t segments = segment_count(chunks_, memory_.segment_bytes());
    for (std::size_t base = 0; base < segments; base += tracks.size()) {
      for (int step = first_step; step < end_step; ++step) {
        for (std::size_t i = 0; i < tracks.size(); ++i) {
          finish(tracks[i]);
          if (base + i < segments) start(tracks[i], base + i, step, step == first_step);
        }
      }
    }
    for (Track& track : tracks) finish(track);
    memory_.finish();
  }

 private:
  struct Track {
    std::byte *free = nullptr, *busy = nullptr;  // one receives while the other is being sent
    const Pieces* chunk = nullptr;               // of the segment being received, if one is
    Range range;
    int step = 0;
    ByteSpan received;
    Transfer sending, receiving;
  };

  void start(Track& track, std::size_t segment, int step, bool sets_out) {
    const ByteView outgoing = sets_out ? own_segment(segment, step, track.busy) : track.received;
    track.step = step;
    track.chunk = &chunks_[order_.around(-2 - step)];
    track.range = track.chunk->segment(segment, memory_.segment_bytes());
    std::byte* direct = step >= lap() ? track.chunk->direct(memory_, track.range).out : nullptr;
    track.received = {direct != nullptr ? direct : track.free, track.range.size()};
    memory_.finish();  // with what is to be sent, and with the buffer that is to receive
    track.receiving = group_.channel().receive(order_.ranks[order_.around(-1)], track.received);
    track.sending = group_.channel().send(order_.ranks[order_.around(1)], outgoing);
  }

  void finish(Track& track) {
    if (track.chunk == nullptr) return;
    group_.wait(track.receiving);
    if (track.step < lap()) {
      add_own_input(track);
    } else if (track.received.data() == track.free) {
      track.chunk->scatter(memory_, track.range, track.free);
    }
    memory_.start();
    group_.wait(track.sending);
    std::swap(track.free, track.busy);
    track.chunk = nullptr;
  }

  ByteView own_segment(std::size_t segment, int step, std::byte* spare) const {
    const Pieces& chunk = chunks_[order_.around(-1 - step)];
    const Range range = chunk.segment(segment, memory_.segment_bytes());
    if (step >= lap() || inputs_ == Form::kPartial || input_is_partial(reduction_)) {
      return chunk.view(memory_, range, spare);
    }
    chunk.for_each(range, [&](Piece piece, std::size_t at) {
      memory_.convert(reduction_, {piece.in, inputs_}, {spare + at, Form::kPartial},
                      elements(piece));
    });
    return {spare, range.size()};
  }

  void add_own_input(const Track& track) const {
    const bool completes = track.step == lap() - 1;
    track.chunk->for_each(track.range, [&](Piece piece, std::size_t at) {
      std::byte* partial = track.received.data() + at;
      const std::array sources{Source{partial, Form::kPartial}, Source{piece.in, inputs_}};
      const Sink sink{partial, completes ? Form::kTensor : Form::kPartial,
                      completes ? piece.out : nullptr};
      memory_.reduce(reduction_, sources, sink, elements(piece));
    });
  }

  std::size_t elements(Piece piece) const { return piece.bytes / size_of(reduction_.dtype); }

  Group& group_;
  Memory& memory_;
  const RingOrder& order_;
  std::span<const Pieces> chunks_;
  Reduction reduction_;
  Form inputs_;
};

}  // namespace

void ring_allreduce(Group& group, Memory& memory, const RingOrder& order,
                    std::span<const Pieces> chunks, const Reduction& reduction, Form inputs) {
  Ring ring(group, memory, order, chunks, reduction, inputs);
  ring.run(0, 2 * ring.lap());
}

void ring_reducescatter(Group& group, Memory& memory, const RingOrder& order,
                        std::span<const Pieces> chunks, const Reduction& reduction) {
  Ring ring(group, memory, order, chunks, reduction, Form::kTensor);
  ring.run(0, ring.lap());
}

void ring_allgather(Group& group, Memory& memory, const RingOrder& order,
                    std::span<const Pieces> chunks) {
  Ring ring(group, memory, order, chunks, {}, Form::kTensor);
  ring.run(ring.lap(), 2 * ring.lap());
}

}  // namespace hvd
