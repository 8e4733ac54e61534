// K or V on its way to a warp's tensor core, as numbers or as the codes of attn/core/quantized.py.
//
// Codes are never scaled one by one. They become 16-bit floats exactly, by moving bits, and their coefficients are
// applied to the scores and to the weights, of which there are far fewer.
#pragma once
#include "operand.cuh"

// Taken from each INT4 code. Around 0, they do not magnify the rounding of what they multiply.
constexpr int INT4_CENTRE = 8;

// Of two 16-bit words of codes, the code number `plane` of each.
template <Dtype FORMAT, Dtype TYPE> DEV u32 unpack_codes(u32 words, int plane) {
  constexpr u32 BOTH = 0x10001;
  // In the mantissa of this float, whose last place is 1, an integer is added to it.
  constexpr u32 WHOLE = TYPE == BFLOAT16 ? 0x4300 : 0x6400;
  if constexpr (FORMAT == INT4) {
    return ptx::subtract<TYPE>(ptx::and_xor(words >> 4 * plane, 0xf * BOTH, WHOLE * BOTH), (WHOLE + INT4_CENTRE) * BOTH);
  } else if constexpr (FORMAT == INT8 && TYPE == FLOAT16) {
    return ptx::subtract<TYPE>(ptx::and_xor(words >> 8 * plane, 0xff * BOTH, (WHOLE + 128) * BOTH), (WHOLE + 128) * BOTH);
  } else if constexpr (FORMAT == INT8) {  // Seven bits fit. The sign chooses between subtracting 128 and 256.
    const u32 bytes = words >> 8 * plane;
    return ptx::subtract<TYPE>(ptx::and_xor(bytes, 0x7f * BOTH, WHOLE * BOTH), ptx::and_xor(bytes, 0x80 * BOTH, WHOLE * BOTH));
  } else if constexpr (FORMAT == E4M3 && TYPE == FLOAT16) {
    return ptx::e4m3_to_float16(__byte_perm(words, 0, 0x3120) >> 16 * plane);
  } else if constexpr (FORMAT == E4M3) {  // The fields go into bfloat16's own, and 2^120 corrects the exponent's bias.
    const u32 bytes = plane ? words : words << 8, MINUS_ZERO = 0x8000 * BOTH;
    const u32 values = ptx::multiply_add_bfloat16(ptx::and_xor(bytes >> 4, 0x7f0 * BOTH, bytes & MINUS_ZERO), 0x7b80 * BOTH, MINUS_ZERO);
    // That reads NaN as 480, the one value that overflows here. Infinity times zero is NaN.
    return ptx::multiply_add_bfloat16(ptx::multiply_add_bfloat16(values, 0x7b10 * BOTH, MINUS_ZERO), MINUS_ZERO, values);
  } else {
    return words;
  }
}

struct Stored {
  Strided rows, scales, shifts;
};

// Where a key's row is.
struct Slot {
  int batch, row;
};

// KEYS rows of WIDTH features in shared memory. Each has GROUPS coefficients; with none, one scale serves a whole head.
template <int KEYS, int WIDTH, Dtype FORMAT, int GROUPS_, bool SHIFTED, Dtype COEFFICIENT> struct alignas(16) CodedTile {
  static constexpr int PLANES = FORMAT == INT4 ? 4 : FORMAT == INT8 || FORMAT == E4M3 ? 2 : 1;  // codes in a word
  static constexpr bool CODED = PLANES > 1, BY_KEY = GROUPS_ > 0, HAS_SHIFT = SHIFTED || FORMAT == INT4;
  static constexpr int GROUPS = BY_KEY ? GROUPS_ : 1, CHUNKS = WIDTH / PLANES / 8;  // of 16 bytes
  // An octet is one plane of a chunk: the eight features that a product takes from a row at a time.
  static constexpr int OCTETS = WIDTH / 8, GROUP_OCTETS = OCTETS / GROUPS;
  static constexpr int COEFFICIENT_BYTES = GROUPS * (COEFFICIENT == FLOAT32 ? 4 : 2);

  struct alignas(COEFFICIENT_BYTES < 4 ? 4 : COEFFICIENT_BYTES) Coefficients {
    u32 words[ceil_div(COEFFICIENT_BYTES, 4)];
  };

  uint4 rows[KEYS][CHUNKS + 1];  // an odd pitch keeps eight rows on different banks
  Coefficients coefficients[BY_KEY ? 1 + SHIFTED : 1][BY_KEY ? KEYS : 1];

  static DEV constexpr int feature(int octet, int n) { return (octet / PLANES * 8 + n) * PLANES + octet % PLANES; }

  // A warp starts to fetch 32 rows from `first`. Each lane knows the slot of one.
  DEV void fetch(int first, const Stored& from, Head head, Slot slot) {
    head.batch = slot.batch;
    const u64 own = (u64)from.rows.at(head, slot.row);
    UNROLL for (int base = 0; base < 32; base += 32 / CHUNKS) {
      const int row = base + lane() / CHUNKS, chunk = lane() % CHUNKS;
      ptx::stream_16_bytes(address(rows[first + row][chunk]), (const uint4*)__shfl_sync(ALL_LANES, own, row) + chunk);
    }
    if constexpr (BY_KEY) fetch(coefficients[0][first + lane()], from.scales.at(head, slot.row));
    if constexpr (SHIFTED) fetch(coefficients[1][first + lane()], from.shifts.at(head, slot.row));
  }

  // 16 rows in a warp's registers. Across the lanes, `octet(n, 0)` is the first 8 rows' and `octet(n, 1)` the others'.
  struct Fragment {
    u32 words[2 * CHUNKS];
    template <Dtype TYPE> DEV u32 octet(int n, int half) const {
      return unpack_codes<FORMAT, TYPE>(words[n / PLANES * 2 + half], n % PLANES);
    }
  };
  template <bool TRANSPOSE> DEV Fragment fragment(int first) const {
    Fragment loaded;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2)
      ptx::load_matrices<TRANSPOSE>(loaded.words + 2 * chunk, address(rows[first + lane() % 16][chunk + lane() / 16]));
    return loaded;
  }

  // What a warp needs to know of one head's coefficients.
  struct Scaling {
    float whole_head = 1.f;
    bool upper[2];  // a lone 16-bit coefficient comes with its neighbour, and this says which of the two it is

    DEV Scaling(const Stored& of, Head head) {
      head.batch = 0;
      const char *scale = of.scales.at(head, 0), *shift = of.shifts.at(head, 0);
      upper[0] = (u64)scale & 2, upper[1] = (u64)shift & 2;
      if constexpr (CODED && !BY_KEY) whole_head = ptx::element<COEFFICIENT>(scale);
    }

    // A key's scale and shift, for codes as `unpack_codes` gives them.
    DEV float2 of(const CodedTile& tile, int key, int group) const {
      const auto read = [&](int which) {
        const Coefficients own = tile.coefficients[which][key];
        if constexpr (COEFFICIENT == FLOAT32) return __uint_as_float(own.words[group]);
        else return ptx::unpack<COEFFICIENT>(own.words[group / 2], GROUPS == 1 ? upper[which] : group % 2);
      };
      const float scale = BY_KEY ? read(0) : whole_head, shift = SHIFTED ? read(1) : 0.f;
      return {scale, FORMAT == INT4 ? shift + INT4_CENTRE * scale : shift};
    }
  };

 private:
  static DEV void fetch(Coefficients& to, const char* from) {
    if constexpr (COEFFICIENT_BYTES == 2) ptx::copy<4>(address(to), (const char*)((u64)from & ~2ull), (u64)from & 2 ? 4 : 2);
    else ptx::copy<COEFFICIENT_BYTES>(address(to), from);
  }
};
