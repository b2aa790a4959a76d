//! GPT-2's alphabet, which gives every byte a printable character.

const fn prints_as_itself(byte: u8) -> bool {
    matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..)
}

/// The bytes that do not print take the code points from U+0100 up, in order.
static CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let mut spare = 0x100;
    let mut byte = 0;
    while byte < 256 {
        if prints_as_itself(byte as u8) {
            chars[byte] = byte as u8 as char;
        } else {
            chars[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    chars
};

static BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub fn char_of(byte: u8) -> char {
    CHARS[usize::from(byte)]
}

pub fn byte_of(code: u32) -> Option<u8> {
    *BYTES.get(code as usize)?
}
