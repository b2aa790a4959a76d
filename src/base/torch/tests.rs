use super::*;

const STATES: [&str; 4] = ["state", "state-protocol4", "state-legacy", "state-zip64"];

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/torch/{name}.pt", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn failure(file: &[u8]) -> String {
    read(file).err().expect("the file should be refused").to_string()
}

/// A file in the old layout, which is easy to write by hand, with one storage "0" of four floats.
fn with_pickle(program: &[u8]) -> Vec<u8> {
    [LEGACY_MAGIC, b"N.N.", program, b"]U\x010a.", &4u64.to_le_bytes(), &[0; 16]].concat()
}

fn view(offset: i32, len: i32, stride: i32) -> Vec<u8> {
    let int = |value: i32| [b"J", &value.to_le_bytes()[..]].concat();
    let start = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04tQ";
    with_pickle(&[&start[..], &int(offset), &int(len), b"\x85", &int(stride), b"\x85tR."].concat())
}

#[test]
fn reads_a_tensor_of_each_type() {
    use DType::*;
    let types = [("float16", F16), ("bfloat16", BF16), ("float32", F32), ("float64", F64)];
    for (name, dtype) in types.into_iter().chain([("int32", I32), ("int64", I64)]) {
        let file = sample(name);
        let [tensor] = &read(&file).unwrap()[..] else { panic!("{name} holds one tensor") };
        assert_eq!((tensor.name.as_str(), tensor.dtype, &tensor.shape[..]), ("", dtype, &[5][..]));
        assert_eq!(tensor.to_f32().unwrap(), [3.0, 0.0, -2.0, 96.0, 1.0], "{name}");
        assert!(matches!(tensor.bytes(), Ok(Cow::Borrowed(_))));
    }
}

#[test]
fn follows_strides_and_offsets() {
    let file = sample("strided");
    let tensor = &read(&file).unwrap()[0];
    assert_eq!(tensor.shape, [3, 3]);
    assert_eq!(tensor.to_f32().unwrap(), [7.0, 13.0, 19.0, 9.0, 15.0, 21.0, 11.0, 17.0, 23.0]);
}

#[test]
fn reads_a_state_dict_in_every_layout() {
    let expected = [
        ("weight", vec![2, 3], vec![0.0, 1.0, 2.0, 6.0, 7.0, 8.0]),
        ("bias", vec![2], vec![0.5, 0.5]),
        ("rows", vec![2, 6], (12..24).map(|value| value as f32).collect()),
        ("inner.scale", vec![], vec![7.0]),
        ("inner.empty", vec![0, 3], vec![]),
    ];
    for name in STATES {
        let file = sample(name);
        let tensors = read(&file).unwrap();
        let found: Vec<_> = tensors.iter().map(|t| (t.name.as_str(), t.shape.clone(), t.to_f32().unwrap())).collect();
        assert_eq!(found, expected, "{name}");
    }
}

#[test]
fn every_cut_is_an_error() {
    for name in STATES {
        let file = sample(name);
        assert!((0..file.len()).all(|len| read(&file[..len]).is_err()), "{name}");
    }
}

#[test]
fn damage_gives_an_error_or_whole_tensors() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in STATES {
        let intact = sample(name);
        for _ in 0..3000 {
            let mut file = intact.clone();
            for _ in 0..random.usize(1..4) {
                file[random.usize(..intact.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            for tensor in read(&file).unwrap_or_default() {
                assert_eq!(tensor.to_f32().unwrap().len(), tensor.elements());
            }
        }
    }
}

#[test]
fn a_reference_to_code_is_refused_by_name() {
    assert!(failure(&sample("foreign")).contains(".print; only plain tensors"));
}

#[test]
fn a_view_must_stay_within_its_storage() {
    assert_eq!(read(&view(1, 2, 2)).unwrap()[0].to_f32().unwrap(), [0.0; 2]);
    assert!(failure(&view(2, 2, 2)).contains("reaches past"));
    assert!(failure(&view(0, i32::MAX, i32::MAX)).contains("reaches past"));
    assert!(failure(&view(0, i32::MAX, 0)).contains("larger than its data"));
    assert!(failure(&view(3, 2, -1)).contains("of -1"));
}

#[test]
fn depth_cycles_and_length_are_bounded() {
    let nested = [&b")"[..], &[0x85; 500_000], b"."].concat();
    assert!(Pickle::parse(&mut &nested[..]).unwrap().tensors().unwrap().is_empty());
    let holds_itself = b"}q\x00U\x01ah\x00s.";
    assert!(Pickle::parse(&mut &holds_itself[..]).unwrap().tensors().unwrap().is_empty());
    assert!(failure(&with_pickle(&vec![b'('; 3 << 20])).contains("instructions"));
}
