use super::*;

fn sample() -> (Metadata, Vec<TensorSpec>, Vec<u8>) {
    let mut metadata = Metadata::default();
    metadata.set("name", "sample");
    metadata.set("count", 7u32);
    metadata.set("flag", true);
    metadata.set("scores", [0.5f32, -2.0].into_iter().collect::<Array>());
    metadata.set("tokens", Array::of_strings([&b"a"[..], b"", b"\xff\x00"]));
    let tensors = vec![
        TensorSpec { name: "first".into(), dtype: DType::Q4_0, shape: vec![32, 3] },
        TensorSpec { name: "last".into(), dtype: DType::F32, shape: vec![8] },
    ];
    let mut writer = Writer::new(Vec::new(), Magic::PowerInfer, &metadata, &tensors).unwrap();
    for data in [&[1; 50][..], &[1; 4], &[2; 32]] {
        writer.write(data).unwrap();
    }
    (metadata, tensors, writer.finish().unwrap())
}

#[test]
fn what_is_written_reads_back() {
    let (metadata, tensors, file) = sample();
    let gguf = Gguf::parse(&file).unwrap();
    assert_eq!((gguf.magic, &gguf.metadata), (Magic::PowerInfer, &metadata));
    assert!(gguf.tensors.iter().map(|tensor| &tensor.spec).eq(&tensors));
    assert_eq!(file[gguf.tensors[0].data.clone()], [1; 54]);
    assert_eq!(file[gguf.tensors[1].data.clone()], [2; 32]);
    assert_eq!(metadata.floats("scores"), Ok(Some(vec![0.5, -2.0])));
    assert!(metadata.int::<u32>("name").unwrap_err().to_string().contains("key name"));
}

#[test]
fn a_cut_anywhere_is_refused() {
    let (_, _, file) = sample();
    for len in 0..file.len() {
        assert!(Gguf::parse(&file[..len]).unwrap_err().to_string().contains("cut short"), "at {len}");
    }
    assert!(Gguf::parse(&file[..file.len() - 1]).unwrap_err().to_string().contains("tensor last"));
}

#[test]
fn altered_files_never_point_outside_themselves() {
    let (_, _, original) = sample();
    let mut rng = fastrand::Rng::with_seed(2);
    let mut refused = 0;
    for _ in 0..20_000 {
        let mut file = original.clone();
        for _ in 0..rng.usize(1..4) {
            file[rng.usize(..original.len())] = [0, 1, 0x80, 0xff, rng.u8(..)][rng.usize(..5)];
        }
        match Gguf::parse(&file) {
            Ok(gguf) => assert!(gguf.tensors.iter().all(|tensor| file.get(tensor.data.clone()).is_some())),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 5_000);
}
