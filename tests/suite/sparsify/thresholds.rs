//! Models without exact zeros, and the screened head.

use super::*;
use crate::tiny;
use hearth::model::Weight;
use hearth::{Lora, Observer, Source};
use hearth_base::sys::pool::Team;
use std::sync::Mutex;

/// The documented meaning of a sparsified file's thresholds, applied to the model that it was made from.
struct Cutting(Arc<Model>);

impl Observer for Cutting {
    fn input(&mut self, _: &Team<'_>, weight: &Weight, rows: &mut [f32]) {
        let Some(cuts) = self.0.files().tensor(&weight.tensor.replace(".weight", ".cuts")) else { return };
        let cuts = Vec::from_iter(cuts.data().unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        let (centres, limits) = cuts.split_at(weight.cols);
        for (index, value) in rows.iter_mut().enumerate().skip(weight.cols) {
            let input = index % weight.cols;
            if (*value - centres[input]).abs() < limits[input] {
                *value = centres[input];
            }
        }
    }
}

/// Prompts are the input's, and generation is the input's with the thresholds applied.
#[track_caller]
fn assert_follows_the_format(dense: &Arc<Model>, sparse: &Arc<Model>, tolerance: f32) {
    let original = logits(dense, 24);
    [24, 3].into_iter().for_each(|chunk| assert!(median_error(&logits(sparse, chunk), &original) < tolerance));
    let mut context = tiny::ready(dense, ContextOptions::default());
    context.set_observer(Some(Arc::new(Mutex::new(Cutting(Arc::clone(sparse)))))).unwrap();
    let (expected, generated) = (feed(&mut context, 0, &tiny::tokens(5, 24), 24), logits(sparse, 1));
    let (error, change) = (median_error(&generated, &expected), median_error(&generated, &original));
    assert!(error < change / 2.0 && change > 2.0 * tolerance, "off by {error}, of a change of {change}");
    assert!(relative_error(&generated[0], &original[0]) < tolerance, "the first token is dense");
}

#[test]
fn every_type_keeps_its_weights_and_reads_fewer_of_them() {
    // Falcon has its queries, keys and values in one tensor.
    for (arch, dtype) in [(Arch::Llama, DType::Q8_0), (Arch::Falcon, DType::F16), (Arch::Falcon, DType::Q4_0)] {
        let (_folder, input) = dense_twin(&shape(arch, dtype));
        let (output, report) = run(&input, &Options { screen: false, ..quick("gelu", 0.1) }).unwrap();
        assert!((0.02..=0.1).contains(&report.quality.kl()), "{report:?}");
        assert!(report.layer_bytes[1] < 0.8 * report.layer_bytes[0], "{report:?}");
        let (dense, sparse) = (with_activation(&input, "gelu"), load(&output));
        assert!(sparse.bytes() < dense.bytes() + dense.bytes() / 10);
        assert_follows_the_format(&dense, &sparse, if dtype == DType::F16 { 1e-3 } else { 2e-2 });
    }
}

#[test]
fn windows_experts_recurrent_layers_and_encoders_take_thresholds() {
    for kind in tiny::KINDS {
        let mut draft = tiny::draft(kind);
        draft.metadata.set(&format!("{kind}.decoder_start_token_id"), 0u32);
        let (_folder, input) = draft.write();
        let (output, _) = run(&input, &quick("silu", 0.05)).unwrap();
        assert_follows_the_format(&with_activation(&input, "silu"), &load(&output), 1e-4);
    }
}

#[test]
fn an_adapter_works_on_a_matrix_with_thresholds() {
    let (_folder, input) = tiny::draft("llama").write();
    let (output, _) = run(&input, &quick("silu", 0.2)).unwrap();
    assert!(load(&output).files().tensor("blk.1.ffn_down.cuts").is_some());
    let mut lora = crate::adapters::adapter("llama");
    lora.add("blk.1.ffn_down.weight.lora_a", &[tiny::NEURONS, 4]);
    lora.add("blk.1.ffn_down.weight.lora_b", &[4, tiny::WIDTH]);
    let [expected, found] = [input, output].map(|path| {
        let (model, (_folder, adapter)) = (load(&path), lora.write());
        let mut context = tiny::ready(&model, ContextOptions::default());
        context.set_loras(vec![(Lora::load(&model, Source::Path(&adapter)).unwrap(), 1.0)]).unwrap();
        feed(&mut context, 0, &tiny::tokens(5, 12), 12)
    });
    assert_close(&found, &expected);
}

#[test]
fn a_screened_head_gives_the_likeliest_logits_exactly() {
    let path = fixture("sparsified/v1-thresholds.gguf");
    let everything = vec![(hearth::model::sparsified::SHORTLIST_KEY.into(), u32::MAX.into())];
    let exact = logits(&hearth_tools::calibration::load(Source::Path(&path), everything).unwrap(), 1);
    for (screened, exact) in logits(&load(&path), 1).iter().zip(&exact).skip(1) {
        let mut order = Vec::from_iter(0..exact.len());
        order.sort_by(|&a, &b| exact[b].total_cmp(&exact[a]));
        let is_exact = |&token: &usize| screened[token] == exact[token];
        assert!(order[..10].iter().all(is_exact));
        assert!(order.iter().filter(|token| is_exact(token)).count() < exact.len() / 2);
        assert!(relative_error(screened, exact) < 0.4);
    }
}

#[test]
fn a_budget_that_cannot_be_met_writes_nothing() {
    let (folder, input) = dense_twin(&shape(Arch::Llama, DType::Q8_0));
    let before = (std::fs::read(&input).unwrap(), folder.path().read_dir().unwrap().count());
    for (max_kl, cause) in [(0.0, "only FFNs with a ReLU-family"), (1e-7, "the least that is worth doing measured")] {
        let error = run(&input, &quick("silu", max_kl)).unwrap_err().to_string();
        assert!(error.contains("cannot be met") && error.contains(cause), "{error}");
    }
    assert!((std::fs::read(&input).unwrap(), folder.path().read_dir().unwrap().count()) == before);
}
