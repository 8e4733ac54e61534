// K or V on its way to a warp's tensor core, as numbers or as the codes of attn/core/quantized.py.
//
// Codes become 16-bit floats exactly, by moving bits. Their coefficients are left for the scores and the weights, of
// which there are far fewer. Only INT4 values are dequantized on the spot: summing their codes and their shifts apart
// would leave the result as the small difference of two long sums.
#pragma once
#include "sm90/operand.cuh"

constexpr u32 BOTH_HALVES = 0x10001;
constexpr u32 LOWER_HALVES = 0x5410, UPPER_HALVES = 0x7632;  // of two words, for __byte_perm
// INT4 values are made this much smaller, which keeps any `code * scale + shift` inside float16.
constexpr float INT4_HEADROOM = 16.f;
constexpr u32 SIXTEENTHS = 0x2c00 * BOTH_HALVES;

// INT4 codes with the bits of `base` around them. Alone they are subnormal float16s, which tensor cores do not flush.
DEV u32 nibbles(u32 words, int plane, u32 base = 0) {
  return ptx::and_xor(words >> plane / 2 * 8, (plane % 2 ? 0xf0 : 0x0f) * BOTH_HALVES, base);
}
DEV constexpr float nibble_unit(int plane) { return plane % 2 ? 0x1p-20f : 0x1p-24f; }

// Of two 16-bit words of codes, the code number `plane` of each. INT4 comes in sixteenths.
// Integers go into the mantissa of a float whose last place suits them, and that float is then taken away.
template <Dtype FORMAT, Dtype TYPE> DEV u32 unpack_codes(u32 words, int plane) {
  if constexpr (FORMAT == INT4) {
    const u32 base = (plane % 2 ? 0x4400 : 0x5400) * BOTH_HALVES;  // 4 and 64
    return ptx::subtract<FLOAT16>(nibbles(words, plane, base), base);
  } else if constexpr (FORMAT == INT8 && TYPE == FLOAT16) {
    constexpr u32 BASE = 0x6480 * BOTH_HALVES;  // 1024 + 128
    return ptx::subtract<TYPE>(ptx::and_xor(words >> 8 * plane, 0xff * BOTH_HALVES, BASE), BASE);
  } else if constexpr (FORMAT == INT8) {  // Seven bits fit. The sign chooses between taking 128 and 256 away.
    const u32 bytes = words >> 8 * plane, BASE = 0x4300 * BOTH_HALVES;
    const u32 low_bits = ptx::and_xor(bytes, 0x7f * BOTH_HALVES, BASE);
    return ptx::subtract<TYPE>(low_bits, ptx::and_xor(bytes, 0x80 * BOTH_HALVES, BASE));
  } else if constexpr (FORMAT == E4M3 && TYPE == FLOAT16) {
    return ptx::e4m3_to_float16(__byte_perm(words, 0, 0x3120) >> 16 * plane);
  } else if constexpr (FORMAT == E4M3) {  // The fields go into bfloat16's own, and 2^120 corrects the exponent's bias.
    const u32 bytes = plane ? words : words << 8, MINUS_ZERO = 0x8000 * BOTH_HALVES;
    const u32 fields = ptx::and_xor(bytes >> 4, 0x7f0 * BOTH_HALVES, bytes & MINUS_ZERO);
    const u32 values = ptx::multiply_add<TYPE>(fields, 0x7b80 * BOTH_HALVES, MINUS_ZERO);
    // That reads NaN as 480, the one value that overflows here. Infinity times zero is NaN.
    const u32 probe = ptx::multiply_add<TYPE>(values, 0x7b10 * BOTH_HALVES, MINUS_ZERO);
    return ptx::multiply_add<TYPE>(probe, MINUS_ZERO, values);
  } else {
    return words;
  }
}

struct Stored {
  Operand rows;             // as 16-bit words
  Strided coefficients[2];  // scales and shifts
};

// The stages of K or of V in shared memory, each KEYS rows of WIDTH features.
// A row has GROUPS coefficients; with none, one scale serves a whole head.
template <int KEYS, int WIDTH, Dtype FORMAT, int GROUPS, Dtype COEFFICIENT> struct CodedStages {
  static constexpr int PLANES = FORMAT == INT4 ? 4 : FORMAT == INT8 || FORMAT == E4M3 ? 2 : 1;  // codes in a word
  static constexpr bool CODED = PLANES > 1, SCALED_BY_KEY = PLANES == 2 && GROUPS > 0;
  // An octet is one plane of 16 bytes: the eight features that a product takes from a row at a time.
  static constexpr int OCTETS = WIDTH / 8, ROW_BYTES = 2 * WIDTH / PLANES;
  static constexpr int COEFFICIENT_BYTES = GROUPS * (COEFFICIENT == FLOAT32 ? 4 : 2);

  static DEV constexpr int group(int octet) { return GROUPS > 1 ? octet * GROUPS / OCTETS : 0; }
  static DEV constexpr int feature(int octet, int n) { return (octet / PLANES * 8 + n) * PLANES + octet % PLANES; }

  // As a SharedTile, but short rows have narrower chunks. They are loaded by `Slice::load_rolled`.
  struct alignas(1024) Rows {
    static constexpr int COLUMNS = ROW_BYTES / 2, BOX = COLUMNS >= CHUNK ? CHUNK : COLUMNS >= 32 ? 32 : 16;
    static constexpr int ROLL = COLUMNS % BOX, PITCH = 2 * BOX, LOADED_ROW_BYTES = ceil_div(COLUMNS, BOX) * PITCH;
    char bytes[KEYS * LOADED_ROW_BYTES];

    static DEV u32 offset(int row, int column) { return (column / BOX * KEYS + row) * PITCH + column % BOX * 2; }
    DEV void load(const Slice& from, u32 barrier, int row) { from.load_rolled<ROLL, BOX>(*this, barrier, row); }
    // A lane's address for `ldmatrix`, in the 16 x 16 square from `first` and `column`, which are multiples of 16.
    // The chunk is added last, so that all chunks share the few swizzled offsets.
    DEV u32 swizzled(int first, int column) const {
      const int rolled = (column + COLUMNS - ROLL) % COLUMNS;
      const u32 swizzle = (lane() % 16 * PITCH / CHUNK_BYTES) % (PITCH / 16) * 16;
      const u32 in_chunk = (lane() % 16 * PITCH + rolled % BOX * 2 + lane() / 16 * 16) ^ swizzle;
      return address(*this) + in_chunk + offset(first, rolled / BOX * BOX);
    }
  };
  struct alignas(COEFFICIENT_BYTES < 4 ? 4 : COEFFICIENT_BYTES) Coefficients {
    u32 words[COEFFICIENT_BYTES < 4 ? 1 : COEFFICIENT_BYTES / 4];
  };

  Rows rows[STAGES];
  Coefficients scales[STAGES][GROUPS ? KEYS : 1], shifts[STAGES][FORMAT == INT4 ? KEYS : 1];

  // Copies one head's coefficients. Each producer warp has a short time for it, so the addresses are kept simple.
  struct Fetcher {
    static constexpr int ARRAYS = FORMAT == INT4 ? 2 : GROUPS > 0;
    const Stored& from;
    const char* first[2];
    int bytes[2];

    DEV Fetcher(const Stored& from, Head head) : from(from) {
      if constexpr (PAGED) head.batch = 0;
      UNROLL for (int n = 0; n < ARRAYS; n++) {
        const u64 own = (u64)from.coefficients[n].at(head, 0);
        // The shortest copy is a word. Whatever lies after a lone coefficient may not be there to read.
        first[n] = (const char*)(own & ~2ull), bytes[n] = COEFFICIENT_BYTES == 2 ? 2 + (own & 2) : COEFFICIENT_BYTES;
      }
    }

    DEV void fetch(CodedStages& to, int stage, int key, u32 page, u32 row) const {
      UNROLL for (int n = 0; n < ARRAYS; n++) {
        const Strided& array = from.coefficients[n];
        const char* own =
            first[n] + (u64)row * (u32)array.row_stride + (PAGED ? (u64)page * (u32)array.batch_stride : 0);
        ptx::copy<sizeof(Coefficients)>(address(n ? to.shifts[stage][key] : to.scales[stage][key]), own, bytes[n]);
      }
    }
  };

  // A warp's view of one head.
  struct Reader {
    const CodedStages& stages;
    float whole_head = 1.f;  // the scale, where there are no GROUPS
    u32 lone_halves[2];  // A 16-bit coefficient comes with its neighbour. These pick it from two such words.

    DEV Reader(const CodedStages& stages, const Stored& of, Head head) : stages(stages) {
      head.batch = 0;
      const char* first[2] = {of.coefficients[0].at(head, 0), of.coefficients[1].at(head, 0)};
      UNROLL for (int n = 0; n < 2; n++) lone_halves[n] = (u64)first[n] & 2 ? UPPER_HALVES : LOWER_HALVES;
      if constexpr (CODED && GROUPS == 0) whole_head = ptx::element<COEFFICIENT>(first[0]);
    }

    DEV float scale(int stage, int key, int group = 0) const {
      const Coefficients all = stages.scales[stage][key];
      if constexpr (COEFFICIENT == FLOAT32) return __uint_as_float(all.words[0]);
      else if constexpr (GROUPS > 1) return ptx::unpack<COEFFICIENT>(all.words[group / 2], group % 2);
      else return ptx::unpack<COEFFICIENT>(__byte_perm(all.words[0], 0, lone_halves[0]), 0);
    }

    // The shifts of groups `first_column()` and the next. Lanes past the last group get some other's.
    DEV u32 shifts(int stage, int key) const {
      const u32 word = stages.shifts[stage][key].words[lane() % (sizeof(Coefficients) / 4)];
      return GROUPS > 1 ? word : __byte_perm(word, word, lone_halves[1]);
    }

    // Calls `use(n, operand)` for each even octet n, with it and the next for 16 keys from `first`: a product's left
    // operand, whose rows are those keys. INT4 comes as `nibbles`.
    template <Dtype TYPE, class Use> DEV void by_keys(int stage, int first, Use use) const {
      const Words<false> words(stages.rows[stage], first);
      UNROLL for (int n = 0; n < OCTETS; n += 2) {
        u32 operand[4];
        UNROLL for (int w = 0; w < 4; w++) {
          const int octet = n + w / 2, plane = octet % PLANES;
          const u32 codes = words.of(octet, w % 2);
          operand[w] = FORMAT == INT4 ? nibbles(codes, plane) : unpack_codes<FORMAT, TYPE>(codes, plane);
        }
        use(n, operand);
      }
    }

    // The same with those features for rows, and INT4 dequantized. `kept` masks each eight keys' codes.
    template <Dtype TYPE, class Use> DEV void by_features(int stage, int first, const u32 (&kept)[2], Use use) const {
      const Words<true> words(stages.rows[stage], first);
      UNROLL for (int n = 0; n < OCTETS; n += 2) {
        u32 operand[4];
        UNROLL for (int w = 0; w < 4; w++) {
          const int octet = n + w % 2, eight = w / 2, key = first + 8 * eight + first_column();
          operand[w] = unpack_codes<FORMAT, TYPE>(words.of(octet, eight) & kept[eight], octet % PLANES);
          if constexpr (FORMAT == INT4) {
            const u32 scales = of_two_keys(stages.scales[stage] + key, group(octet), lone_halves[0]);
            const u32 shifts = of_two_keys(stages.shifts[stage] + key, group(octet), lone_halves[1]);
            const u32 shrunk_shifts = ptx::multiply_add<FLOAT16>(shifts, SIXTEENTHS, 0);
            operand[w] = ptx::multiply_add<FLOAT16>(operand[w], scales, shrunk_shifts);
          }
        }
        use(n, operand);
      }
    }

   private:
    // 16 keys' rows, spread over a warp.
    template <bool TRANSPOSE> struct Words {
      u32 words[ROW_BYTES / 16][2];

      DEV Words(const Rows& rows, int first) {
        UNROLL for (int n = 0; n < ROW_BYTES / 16; n += 2)
          ptx::load_matrices<TRANSPOSE>(words[n], rows.swizzled(first, 8 * n));
      }
      DEV u32 of(int octet, int eight) const { return words[octet / PLANES][eight]; }
    };

    static DEV u32 of_two_keys(const Coefficients* of, int group, u32 lone_half) {
      const Coefficients first = of[0], second = of[1];
      const u32 halves = GROUPS == 1 ? lone_half : group % 2 ? UPPER_HALVES : LOWER_HALVES;
      return __byte_perm(first.words[group / 2], second.words[group / 2], halves);
    }
  };
};
