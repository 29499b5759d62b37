"""Turns packed codes into the 16-bit floats that a tensor core takes, without rounding any.

Both halves of an int32 are unpacked at once. A code's bits read as a tiny float, subnormal or just
above, and one multiplication rescales it.
"""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def unit(form, dtype):
    """`values` returns each code's value divided by this, since the type has no larger gain."""
    return 1 if form.exponent_bits else 2 ** (dtype.fp_mantissa_width - 1) / form.code.divisor


@triton.jit
def fp8_as_f32(code):
    """Moves the fields to those of an f32, subnormals too, and makes up for the smaller bias."""
    bits = (code.to(tl.int32) << 24 >> 4) & (-(1 << 31) | 0x7F << 20)
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _moved(word, SOURCE: tl.constexpr, GOAL: tl.constexpr, BITS: tl.constexpr):
    """Moves a bit field within each half of the word, and zeroes the other bits."""
    word = word << GOAL - SOURCE if GOAL > SOURCE else word >> SOURCE - GOAL
    return word & ((1 << BITS) - 1 << GOAL) * 0x10001


@triton.jit
def _rescaled_half(word, gain, addend, DTYPE: tl.constexpr):
    half = word.to(tl.uint16).to(DTYPE, bitcast=True)
    if addend is None:
        half *= gain
    else:
        half = tl.fma(half, tl.full(half.shape, gain, DTYPE), tl.broadcast_to(addend, half.shape))
    return half


@triton.jit
def _rescaled(word, gain, addend, DTYPE: tl.constexpr):
    """Reads the word's halves as floats, multiplies them by `gain` and adds any `addend`."""
    # ptxas joins the two halves into one instruction. In the other order it adds two swaps.
    high = _rescaled_half(word >> 16, gain, addend, DTYPE)
    return _rescaled_half(word, gain, addend, DTYPE), high


@triton.jit
def fp8_in_word(word, BYTE: tl.constexpr, DTYPE: tl.constexpr):
    """Widens one of a word's four FP8s. The compiler shares the work with the other half's."""
    AT: tl.constexpr = BYTE % 2 * 8
    word = _moved(word, AT + 7, 15, 1) | _moved(word, AT, DTYPE.fp_mantissa_width - 3, 7)
    return _rescaled(word, 2.0 ** (DTYPE.exponent_bias - 7), None, DTYPE)[BYTE // 2]


@triton.jit
def _word(block_at, step, INDEX: tl.constexpr):
    return tl.load(block_at + INDEX * step).to(tl.uint32)


@triton.jit
def _codes(block_at, step, PIECE: tl.constexpr, BITS: tl.constexpr, GOAL: tl.constexpr):
    """Returns a piece's codes at bit `GOAL` of each half. A code may continue in the next word."""
    WORD: tl.constexpr = PIECE * BITS // 16
    AT: tl.constexpr = PIECE * BITS % 16
    LOW: tl.constexpr = min(BITS, 16 - AT)
    codes = _moved(_word(block_at, step, WORD), AT, GOAL, LOW)
    if LOW < BITS:
        codes |= _moved(_word(block_at, step, WORD + 1), 0, GOAL + LOW, BITS - LOW)
    return codes


@triton.jit
def _permute(low, high, selector):
    """Each of the selector's first four nibbles, all below 8, picks a byte of the two words."""
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    selector = tl.cast(selector, tl.uint32)
    if _IS_INTERPRETED:  # The interpreter runs no PTX.
        both, picked = high.to(tl.uint64) << 32 | low.to(tl.uint64), 0
        for byte in tl.static_range(4):
            picked |= (both >> (selector >> 4 * byte & 15) * 8 & 0xFF) << 8 * byte
        picked = picked.to(tl.uint32)
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    return picked


@triton.jit
def _levels(block_at, step, FIRST: tl.constexpr, FORMAT: tl.constexpr):
    """Looks two pieces up in a table of constants, and returns them as a word of 8-bit codes."""
    TABLE: tl.constexpr = FORMAT.table_words
    if FORMAT.bits == 4:
        selector = _permute(_word(block_at, step, FIRST // 4), 0, 0x20 + FIRST // 2 % 2 * 0x11)
        lower = _permute(TABLE[0], TABLE[1], selector & 0x7777)
        upper = _permute(TABLE[2], TABLE[3], selector & 0x7777)
        levels = _permute(lower, upper, selector >> 1 & 0x4444 | 0x3210)
    else:
        codes = _codes(block_at, step, FIRST, FORMAT.bits, 0)
        codes |= _codes(block_at, step, FIRST + 1, FORMAT.bits, 4)
        levels = _permute(TABLE[0], TABLE[1], codes | codes >> 8)
    return levels


@triton.jit
def _integers(codes, addend, AT: tl.constexpr, ZERO: tl.constexpr, DTYPE: tl.constexpr):
    """Returns `(code - ZERO) / unit` for the code at bit `AT` of each half's low byte."""
    if addend is None:
        addend = tl.full(codes.shape, -ZERO / 2 ** (DTYPE.fp_mantissa_width - 1), DTYPE)
    return _rescaled(codes, 2.0 ** (DTYPE.exponent_bias - AT), addend, DTYPE)


@triton.jit
def int8_in_word(word, BYTE: tl.constexpr, DTYPE: tl.constexpr):
    """Returns one of a word's four int8s, divided by an integer code's `unit`."""
    return _integers(_permute(word ^ 0x80808080, 0, 0x4440 + BYTE), None, 0, 128, DTYPE)[0]


@triton.jit
def _fp4_values(block_at, step, gain, PIECE: tl.constexpr, DTYPE: tl.constexpr):
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    AT: tl.constexpr = PIECE % 2 * 4
    # One multiplication makes two copies: one puts the sign in place, and the other the rest.
    copies = _codes(block_at, step, PIECE, 4, AT) * ((1 << 15 - AT) + (1 << MANTISSA - 2 - AT))
    word = copies & (1 << 15 | 7 << MANTISSA - 1) * 0x10001
    return _rescaled(word, 2.0 ** (DTYPE.exponent_bias - 1) if gain is None else gain, None, DTYPE)


@triton.jit
def _integer_values(
    block_at, step, addend, PIECE: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
):
    EVEN_OR_ODD_BYTES: tl.constexpr = 0x4240 + PIECE % 2 * 0x101
    if len(FORMAT.table_words) > 0:
        codes = _permute(_levels(block_at, step, PIECE // 2 * 2, FORMAT), 0, EVEN_OR_ODD_BYTES)
        pair = _integers(codes, None, 0, 128, DTYPE)
    elif FORMAT.bits == 8:
        codes = _permute(_word(block_at, step, PIECE // 2), 0, EVEN_OR_ODD_BYTES)
        pair = _integers(codes, addend, 0, FORMAT.zero, DTYPE)
    else:  # A code that lies within a byte keeps its place there, so codes share their shifts.
        IN_BYTE: tl.constexpr = PIECE * FORMAT.bits % 8
        AT: tl.constexpr = IN_BYTE if IN_BYTE + FORMAT.bits <= 8 else 0
        codes = _codes(block_at, step, PIECE, FORMAT.bits, AT)
        pair = _integers(codes, addend, AT, FORMAT.zero, DTYPE)
    return pair


@triton.jit
def values(block_at, step, inner, PIECE: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Returns `(code - zero) / unit` in a 16-bit type, for one piece of a block.

    `step` leads to an output's next piece of items. Unless it is None, `inner` stands in for an
    integer's `-zero / unit`, or for the gain that rescales an FP4.
    """
    if block_at.dtype.element_ty.is_fp8():
        # It goes through f32, since the direct conversion to bf16 runs at a quarter of the rate.
        result = tl.load(block_at + PIECE * step).to(tl.float16).to(tl.float32).to(DTYPE)
    elif not FORMAT.is_paired:
        result = fp8_as_f32(tl.load(block_at + PIECE * step)).to(DTYPE)
    elif FORMAT.exponent_bits > 0:
        result = tl.interleave(*_fp4_values(block_at, step, inner, PIECE, DTYPE))
    else:
        result = tl.interleave(*_integer_values(block_at, step, inner, PIECE, FORMAT, DTYPE))
    return result
