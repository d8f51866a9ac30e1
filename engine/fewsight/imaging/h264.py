"""Detect lost H.264 reference frames (ITU-T H.264, 7.4.3), which FFmpeg conceals without reporting an error."""

from collections.abc import Iterator

_START_CODE = b"\0\0\1"
_NON_IDR_SLICE, _IDR_SLICE, _SEQUENCE_PARAMETER_SET = 1, 5, 7  # nal_unit_type.
_PROFILES_WITH_CHROMA_FORMAT = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244})
_CHROMA_FORMAT_444 = 3
_MAX_SLICE_PREFIX_BYTES, _MAX_SPS_BYTES = 24, 1024
_MAX_FRAME_NUM_BITS = 16
_AVCC_VERSION, _AVCC_LENGTH_SIZE_OFFSET, _AVCC_FIRST_SPS_OFFSET = 1, 4, 8  # In an AVCDecoderConfigurationRecord.


class _BitReader:
    """Reads the payload of a NAL unit. Raises ValueError past its end."""

    def __init__(self, nal_unit: bytes) -> None:
        payload = nal_unit[1:].replace(b"\0\0\3", b"\0\0")  # Removes the emulation prevention bytes.
        self._value, self._remaining_bits = int.from_bytes(payload, "big"), 8 * len(payload)

    def read_bits(self, count: int) -> int:
        self._remaining_bits -= count
        result = self._value >> self._remaining_bits  # A negative shift raises the ValueError.
        self._value ^= result << self._remaining_bits
        return result

    def read_unsigned(self) -> int:
        """Read an Exp-Golomb code."""
        return self.read_bits(2 * (self._remaining_bits - self._value.bit_length()) + 1) - 1

    def read_signed(self) -> int:
        code = self.read_unsigned()
        return (code + 1) // 2 if code % 2 else -code // 2


class ReferenceGapDetector:
    """Follows `frame_num`, which increases by one after each reference frame."""

    def __init__(self, extradata: bytes | None) -> None:
        self._length_size = 0  # Of each NAL unit's length prefix; 0 for start codes.
        self._frame_num_bits = 0  # 0 while there is no SPS, or if the stream permits gaps.
        self._color_plane_bits = 0
        self._reference_frame_num: int | None = None
        if extradata and extradata[0] == _AVCC_VERSION and len(extradata) > _AVCC_FIRST_SPS_OFFSET:
            self.has_gap_before(_START_CODE + extradata[_AVCC_FIRST_SPS_OFFSET:])
            self._length_size = extradata[_AVCC_LENGTH_SIZE_OFFSET] % 4 + 1
        elif extradata:
            self.has_gap_before(extradata)

    def has_gap_before(self, packet: bytes) -> bool:
        """Return whether a reference frame is missing between the previous packet and this one."""
        for offset in self._find_nal_units(packet):
            nal_unit_type = packet[offset] & 0x1F
            try:
                if nal_unit_type == _SEQUENCE_PARAMETER_SET:
                    self._frame_num_bits = 0
                    self._parse_sps(_BitReader(packet[offset : offset + _MAX_SPS_BYTES]))
                elif nal_unit_type in (_NON_IDR_SLICE, _IDR_SLICE):
                    return self._check_slice(packet[offset : offset + _MAX_SLICE_PREFIX_BYTES])
            except ValueError:  # The decoder reports malformed units.
                break
        return False

    def _find_nal_units(self, packet: bytes) -> Iterator[int]:
        offset = 0
        if self._length_size:
            while (start := offset + self._length_size) < len(packet):
                yield start
                offset = start + int.from_bytes(packet[offset:start], "big")
        else:
            while (offset := packet.find(_START_CODE, offset, -1)) >= 0:
                offset += len(_START_CODE)
                yield offset

    def _check_slice(self, nal_unit: bytes) -> bool:
        if not self._frame_num_bits:
            return False
        reader = _BitReader(nal_unit)
        for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
            reader.read_unsigned()
        reader.read_bits(self._color_plane_bits)
        frame_num, modulus = reader.read_bits(self._frame_num_bits), 2**self._frame_num_bits
        is_idr, is_reference = nal_unit[0] & 0x1F == _IDR_SLICE, nal_unit[0] >> 5 > 0
        previous = self._reference_frame_num
        self._reference_frame_num = frame_num if is_reference else (frame_num - 1) % modulus
        return not is_idr and previous is not None and (frame_num - previous) % modulus > 1

    def _parse_sps(self, reader: _BitReader) -> None:
        """Follows the syntax of section 7.3.2.1.1, whose names the comments give."""
        profile = reader.read_bits(8)
        reader.read_bits(16)  # Constraint flags and level_idc.
        reader.read_unsigned()  # seq_parameter_set_id
        self._color_plane_bits = 0
        if profile in _PROFILES_WITH_CHROMA_FORMAT:
            is_444 = reader.read_unsigned() == _CHROMA_FORMAT_444
            if is_444 and reader.read_bits(1):  # separate_colour_plane_flag
                self._color_plane_bits = 2
            for _ in ("bit_depth_luma_minus8", "bit_depth_chroma_minus8"):
                reader.read_unsigned()
            reader.read_bits(1)  # qpprime_y_zero_transform_bypass_flag
            if reader.read_bits(1):  # seq_scaling_matrix_present_flag
                for size in [16] * 6 + [64] * (6 if is_444 else 2):
                    if reader.read_bits(1):
                        _skip_scaling_list(reader, size)
        frame_num_bits = reader.read_unsigned() + 4
        order_count_type = reader.read_unsigned()
        if order_count_type == 0:
            reader.read_unsigned()  # log2_max_pic_order_cnt_lsb_minus4
        elif order_count_type == 1:
            reader.read_bits(1)  # delta_pic_order_always_zero_flag
            for _ in ("offset_for_non_ref_pic", "offset_for_top_to_bottom_field"):
                reader.read_signed()
            for _ in range(reader.read_unsigned()):
                reader.read_signed()  # offset_for_ref_frame
        reader.read_unsigned()  # max_num_ref_frames
        are_gaps_allowed = reader.read_bits(1)
        if not are_gaps_allowed and frame_num_bits <= _MAX_FRAME_NUM_BITS:
            self._frame_num_bits = frame_num_bits


def _skip_scaling_list(reader: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        scale = (scale + reader.read_signed()) % 256
        if not scale:
            return
