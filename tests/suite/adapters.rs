//! LoRA adapters and control vectors.

use crate::harness::*;
use crate::tiny::{self, Draft, NEURONS, VOCAB, WIDTH, ready, tokens};
use hearth::{ContextOptions, Lora, Source};

const RANK: usize = 4;

pub fn adapter(arch: &str) -> Draft {
    let mut draft = Draft::default();
    for (key, value) in [("general.type", "adapter"), ("adapter.type", "lora"), ("general.architecture", arch)] {
        draft.metadata.set(key, value);
    }
    draft.metadata.set("adapter.lora.alpha", 2.0f32);
    draft
}

#[test]
fn an_adapter_equals_its_merged_weights() {
    let cases = [
        ("llama", "blk.0.attn_k.weight", [WIDTH, 32, 1]),
        ("llama", "blk.1.ffn_up.weight", [WIDTH, NEURONS, 1]),
        ("llama", "output.weight", [WIDTH, VOCAB, 1]),
        ("llama", "token_embd.weight", [WIDTH, VOCAB, 1]),
        ("gpt-oss", "blk.1.ffn_down_exps.weight", [NEURONS, WIDTH, 4]),
    ];
    for (arch, name, [cols, rows, stacked]) in cases {
        let (mut base, mut lora, table) = (tiny::draft(arch), adapter(arch), name.contains("embd"));
        let [a_name, b_name] = ["a", "b"].map(|half| format!("{name}.lora_{half}"));
        lora.add(&a_name, &if table { [RANK, rows, 1] } else { [cols, RANK, stacked] });
        lora.add(&b_name, &[RANK, if table { cols } else { rows }, stacked]);
        let (a, b, model) = (lora.values(&a_name).clone(), lora.values(&b_name).clone(), base.load());
        for (index, weight) in base.values(name).iter_mut().enumerate() {
            let (row, col) = (index / cols, index % cols);
            let term = |k| match table {
                true => a[row * RANK + k] * b[col * RANK + k],
                false => b[row * RANK + k] * a[(row / rows * RANK + k) * cols + col],
            };
            *weight += 0.8 * 2.0 / RANK as f32 * (0..RANK).map(term).sum::<f32>();
        }
        let run = |model: &_, loras| {
            let mut context = ready(model, ContextOptions::default());
            context.set_loras(loras).unwrap();
            feed(&mut context, 0, &tokens(1, 10), 4)
        };
        let adapted = run(&model, vec![(Lora::load(&model, Source::Path(&lora.write().1)).unwrap(), 0.8)]);
        assert_close(&adapted, &run(&base.load(), Vec::new()));
        assert!(median_error(&adapted, &run(&model, Vec::new())) > 0.01, "{name}");
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    let model = tiny::draft("llama").load();
    let refusal = |arch, name: &str, shapes: &[[usize; 2]]| {
        let mut lora = adapter(arch);
        shapes.iter().zip(["a", "b"]).for_each(|(shape, half)| lora.add(&format!("{name}.weight.lora_{half}"), shape));
        Lora::load(&model, Source::Path(&lora.write().1)).err().unwrap().to_string()
    };
    assert!(refusal("qwen2", "output", &[]).contains("qwen2"));
    assert!(refusal("llama", "output", &[[WIDTH, RANK]]).contains("lacks output.weight.lora_b"));
    assert!(refusal("llama", "output", &[[WIDTH, RANK], [RANK, 7]]).contains("do not fit"));
    assert!(refusal("llama", "nope", &[[WIDTH, RANK], [RANK, 7]]).contains("no tensor nope"));
}

#[test]
fn a_control_vector_equals_a_bias_on_its_layer() {
    let mut biased = tiny::draft("llama");
    let mut context = ready(&biased.load(), ContextOptions::default());
    biased.add("blk.1.ffn_down.bias", &[WIDTH]);
    let vector = biased.values("blk.1.ffn_down.bias").clone();
    assert!(context.set_control_vectors(&vector, WIDTH / 2, 1..=1).is_err());
    context.set_control_vectors(&vector, WIDTH, 1..=1).unwrap();
    let expected = feed(&mut ready(&biased.load(), ContextOptions::default()), 0, &tokens(2, 6), 3);
    assert_close(&feed(&mut context, 0, &tokens(2, 6), 3), &expected);
}
