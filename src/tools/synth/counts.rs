//! Writes one vector of floats in the format of `torch.save`, which PowerInfer keeps its profiles in.

/// An uncompressed zip of a pickle, the values and a version.
pub fn torch_file(values: &[f32]) -> Vec<u8> {
    let data: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    zip(&[("archive/data.pkl", &pickle(values.len() as u32)), ("archive/data/0", &data), ("archive/version", b"3\n")])
}

/// `_rebuild_tensor_v2(storage "0", offset 0, shape (len,), strides (1,), False, OrderedDict())`.
fn pickle(len: u32) -> Vec<u8> {
    let len = len.to_le_bytes();
    let parts: [&[u8]; 6] = [
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(",
        b"(X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\x000X\x03\0\0\0cpuJ",
        &len,
        b"tQK\0J",
        &len,
        b"\x85K\x01\x85\x89ccollections\nOrderedDict\n)RtR.",
    ];
    parts.concat()
}

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    const VERSION: &[u8] = &[20, 0];
    let short = |value: usize| (value as u16).to_le_bytes();
    let long = |value: usize| (value as u32).to_le_bytes();
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for &(name, data) in members {
        let (name, size) = (name.as_bytes(), long(data.len()));
        // No flags, compression, time or extra field.
        let facts = [VERSION, &[0; 8], &crc32(data).to_le_bytes(), &size, &size, &short(name.len()), &[0; 2]].concat();
        directory.extend([b"PK\x01\x02", VERSION, &facts, &[0; 10], &long(file.len()), name].concat());
        file.extend([b"PK\x03\x04", &facts[..], name, data].concat());
    }
    let count = short(members.len());
    let end = [&b"PK\x05\x06\0\0\0\0"[..], &count, &count, &long(directory.len()), &long(file.len()), &[0; 2]].concat();
    [file, directory, end].concat()
}

fn crc32(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

#[test]
fn the_checksum_is_zip_s() {
    assert_eq!(crc32(b"123456789"), 0xcbf4_3926);
}
