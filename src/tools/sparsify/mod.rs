//! Making a dense model read fewer bytes for each token, within a budget of KL divergence.
//!
//! The text is cut in three. The first part calibrates, the second tunes the method's strength on the original model,
//! and the third checks the file that was written. `docs/sparsify.md` is the manual.

mod algebra;
mod check;
mod estimator;
mod judge;
mod output;
mod predictors;
mod screen;
mod thresholds;

pub use judge::Quality;

use crate::calibration::{self, Runner, is_large, spec_of};
use algebra::Dense;
use hearth::model::Files;
use hearth::model::spec::Ffn;
use hearth::{Model, Observer, Source};
use hearth_base::gguf::{Magic, Value};
use hearth_base::sys::AtomicFile;
use hearth_base::sys::pool::{Pool, Team};
use hearth_base::{During, Progress, Result, bail, ensure, info, warn};
use judge::{Judge, Known};
use output::Edits;
use predictors::Predictors;
use screen::Screen;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use thresholds::Thresholds;

/// The part of the budget that tuning aims at, which leaves room for the difference between two samples of text.
const AIM: f64 = 0.9;
/// Passes over the tuning text, and files written, before giving up.
const TRIALS: u64 = 6;
const ATTEMPTS: usize = 4;

#[derive(Clone, Debug)]
pub struct Options {
    /// The most mean KL divergence from the input, in nats. Zero allows only what is exact.
    pub max_kl: f64,
    /// The least share of true activations that predictors must find.
    pub min_recall: f64,
    /// Without it the model writes its own.
    pub text: Option<PathBuf>,
    /// How much of the text to use; the default depends on the model.
    pub tokens: Option<usize>,
    /// Whether the head may be screened.
    pub screen: bool,
    /// Replaces `hearth.ffn_activation`.
    pub activation: Option<String>,
    /// Zero uses every CPU.
    pub threads: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { max_kl: 0.05, min_recall: 0.99, text: None, tokens: None, screen: true, activation: None, threads: 0 }
    }
}

/// What was done, and what it measured on text that calibration had not seen. Pairs are before and after.
#[derive(Clone, Debug)]
pub struct Report {
    pub layers: String,
    pub head: String,
    pub quality: Quality,
    pub recall: Option<f64>,
    /// Weights read for a generated token.
    pub bytes: [f64; 2],
    /// The same within what the method changes: the FFNs with predictors, and otherwise all the layers' matrices.
    pub layer_bytes: [f64; 2],
    pub by_neuron: bool,
    pub tokens_per_second: [f64; 2],
    pub threads: usize,
}

/// The original model, and what changes to it are tried with.
struct Lab<'a> {
    team: &'a Team<'a>,
    runner: Runner,
    judge: Judge,
    tuning: Vec<Known>,
    progress: Progress<'a>,
}

/// A way to read less, whose strength trades quality for bytes. It holds nothing of the model's file.
trait Method {
    /// KL divergence grows about as this power of the strength.
    const GROWTH: f64;
    const START: f64;

    /// Those that are worth having.
    fn strengths(&self) -> RangeInclusive<f64>;
    /// Does to the original what the output will do at this strength.
    fn simulation(&self, strength: f64) -> impl Observer + 'static;
    /// Makes the edits, which without a strength are exact, and describes them.
    fn store<'a>(&'a self, strength: Option<f64>, edits: &mut Edits<'a>) -> String;
}

/// The greatest strength that was seen to stay within `aim`, and the last divergence seen.
fn search<M: Method>(lab: &mut Lab<'_>, method: &M, aim: f64) -> Result<(Option<f64>, f64)> {
    const STAGE: &str = "searching";
    let (weakest, strongest) = method.strengths().into_inner();
    let (mut good, mut bad, mut strength, mut kl) = (None, f64::INFINITY, M::START.min(strongest), 0.0);
    let (mut done, total) = (0, TRIALS * lab.tuning.len() as u64);
    for _ in (0..TRIALS).filter(|_| weakest <= strongest) {
        kl = lab.judge.try_out(lab.team, &mut lab.runner, method.simulation(strength), &lab.tuning, || {
            done += 1;
            (lab.progress)(STAGE, done, total);
        })?;
        info!("a strength of {strength:.4} costs a KL of {kl:.5}");
        if judge::is_within(kl, aim) {
            good = Some(strength)
        } else {
            bad = strength
        }
        let is_close = (0.93 * aim..=aim).contains(&kl) || good.is_some_and(|good| good >= strongest.min(0.98 * bad));
        if is_close || bad <= weakest {
            break;
        }
        // A miss is followed by a firm step, as rounding alone sets a floor that the power law does not know.
        let factor = (0.97 * aim / kl.max(1e-12)).powf(M::GROWTH.recip()) * if good.is_none() { 0.9 } else { 1.0 };
        let guess = (strength * factor).max(weakest).min(strongest);
        strength =
            good.filter(|&good| !(good < guess && guess < bad)).map_or(guess, |good| good.midpoint(bad.min(strongest)));
    }
    (lab.progress)(STAGE, total, total);
    Ok((good, kl))
}

/// One run of the command.
struct Job<'a> {
    input: &'a Path,
    output: &'a Path,
    options: &'a Options,
    overrides: Vec<(String, Value)>,
    by_neuron: bool,
}

/// Writes a sparsified copy of `input`. It appears whole, checked and within the budget, or not at all.
pub fn sparsify(input: &Path, output: &Path, options: &Options, progress: Progress) -> Result<Report> {
    let Options { max_kl, min_recall, threads, .. } = *options;
    ensure!(max_kl >= 0.0 && max_kl.is_finite(), "the KL budget must be zero or more, not {max_kl}");
    ensure!((0.5..=1.0).contains(&min_recall), "the least recall must be from 0.5 to 1, not {min_recall}");
    // A place that cannot be written to should not take minutes to find.
    drop(AtomicFile::create(output)?);

    let overrides =
        Vec::from_iter(options.activation.iter().map(|name| ("hearth.ffn_activation".into(), name.as_str().into())));
    let model = calibration::load(Source::Path(input), overrides.clone())?;
    AtomicFile::spare(output, model.files().paths.iter().chain(&options.text))?;
    ensure!(model.files().magic == Magic::Gguf, "{} is already sparse; start from a dense GGUF", input.display());
    let by_neuron = !predictors::eligible(&model).is_empty();
    if !by_neuron {
        Thresholds::check(&model)?;
        ensure!(
            max_kl > 0.0,
            "a KL of 0 cannot be met: only FFNs with a ReLU-family activation have exact sparsity, and this model has \
             none outside routed experts in a type that can be stored column-major. Raise --max-kl, or name its \
             activation with --activation"
        );
        warn!(
            "this model has no ReLU to exploit. Such a model gains little speed, and loses lookahead; a smaller type \
             made with an importance matrix is usually faster at a like KL divergence. Try `hearth quantize --imatrix FILE \
             --type q4_0` or `q3_k_m` first"
        );
    }
    let tokens = options.tokens.unwrap_or(if is_large(&model) { 2560 } else { 6400 } * if by_neuron { 2 } else { 1 });
    let passages = calibration::passages(&model, options.text.as_deref(), tokens, threads, progress)?;
    let fifth = passages.len() / 5;
    let (checking, rest) = passages.split_at(fifth);
    let (tuning, calibrating) = rest.split_at(if by_neuron { fifth } else { 2 * fifth });

    let job = Job { input, output, options, overrides, by_neuron };
    Pool::default().enter(threads, |team| {
        let mut runner = Runner::new(&model, threads, true)?;
        let mut tuning = Known::all(&mut runner, &[tuning, checking].concat(), ("running the original", progress))?;
        let checking = tuning.split_off(tuning.len() - checking.len());
        let judge = Judge::new(spec_of(&model).head.as_ref().expect("the model generates text"));
        let mut lab = Lab { team, runner, judge, tuning, progress };
        // From here on only the lab holds the original, and lets go of it before the output is loaded.
        drop(model);
        if by_neuron {
            let calibrated = Predictors::calibrate(&mut lab, calibrating, (max_kl > 0.0).then_some(min_recall))?;
            job.finish(lab, calibrated, &checking)
        } else {
            let calibrated = Thresholds::calibrate(&mut lab, calibrating)?;
            job.finish(lab, calibrated, &checking)
        }
    })
}

impl Job<'_> {
    fn finish<M: Method>(
        &self,
        mut lab: Lab<'_>,
        (method, seen): (M, Vec<Known>),
        checking: &[Known],
    ) -> Result<Report> {
        let Options { max_kl, min_recall, .. } = *self.options;
        let seen =
            Dense { cols: seen[0].hidden.cols, values: seen.into_iter().flat_map(|it| it.hidden.values).collect() };
        let wants_screen = self.options.screen && max_kl > 0.0;
        let mut screen = if wants_screen { Screen::choose(&mut lab, &seen, max_kl)? } else { None };
        let head_kl = screen.as_ref().map_or(0.0, |screen| screen.kl);
        let (mut strength, mut kl) = search(&mut lab, &method, AIM * max_kl - head_kl)?;
        let [ffn_bytes, mixer_bytes] = decoder_bytes(lab.runner.context.model());
        let Lab { team, runner, mut judge, progress, .. } = lab;
        drop(runner);

        for attempt in 1.. {
            let is_exact = strength.is_none() && screen.is_none();
            if is_exact && !self.by_neuron {
                bail!("a KL of {max_kl} cannot be met: the least that is worth doing measured {kl:.4}. Raise --max-kl");
            }
            let mut edits = Edits::default();
            edits.metadata = [&self.overrides[..], &[("hearth.sparse.max_kl".into(), (max_kl as f32).into())]].concat();
            let layers = method.store(strength, &mut edits);
            screen.iter().for_each(|screen| screen.store(&mut edits));
            let mut file = AtomicFile::create(self.output)?;
            output::write(&mut file, &Files::open(Source::Path(self.input), true)?, &edits, team, progress)
                .during(|| format!("cannot write {}", self.output.display()))?;
            let written = file.written()?;
            let load = |side| match side {
                0 => calibration::load(Source::Path(self.input), self.overrides.clone()),
                _ => calibration::load(Source::File { file: written, offset: 0 }, Vec::new()),
            };
            let checked = check::check(&load(1)?, team, &mut judge, checking, progress)?;
            kl = checked.quality.kl();
            ensure!(kl.is_finite(), "the sparsified model's logits are not finite");
            let missed = checked.recall.map_or(0.0, |recall| (1.0 - recall) / (1.0 - min_recall));
            if is_exact || judge::is_within(kl, max_kl) && missed <= 1.0 {
                let paces = check::race(load, &checking[0].passage, team.size(), progress)?;
                file.commit()?;
                let head = [judge.head().data.len(), screen.as_ref().map_or(judge.head().data.len(), |it| it.bytes)];
                let [before, after] = [paces[0].bytes - head[0] as f64, checked.bytes - head[1] as f64];
                return Ok(Report {
                    layers,
                    head: screen.as_ref().map_or("exact".into(), Screen::describe),
                    quality: checked.quality,
                    recall: checked.recall,
                    bytes: [paces[0].bytes, checked.bytes],
                    layer_bytes: if self.by_neuron { [ffn_bytes, after - mixer_bytes] } else { [before, after] },
                    by_neuron: self.by_neuron,
                    tokens_per_second: paces.map(|pace| pace.tokens_per_second),
                    threads: team.size(),
                });
            }
            info!(
                "the check measured a KL of {kl:.5} and a recall of {:?}, so the model is made again",
                checked.recall
            );
            let excess = ((kl - head_kl) / (max_kl - head_kl)).max(0.0).powf(M::GROWTH.recip()).max(missed);
            let weaker = strength.map(|strength| strength / excess * AIM.powf(M::GROWTH.recip()));
            screen = screen.filter(|_| strength.is_some());
            strength = weaker.filter(|weaker| attempt + 1 < ATTEMPTS && method.strengths().contains(weaker));
        }
        unreachable!("an attempt without a strength is followed by one that is exact")
    }
}

/// The bytes of the decoder's FFNs, and of its other matrices.
fn decoder_bytes(model: &Arc<Model>) -> [f64; 2] {
    let (spec, mut bytes) = (spec_of(model), [0.0; 2]);
    for block in spec.decoder.iter().flat_map(|stack| &spec.blocks[stack.blocks.clone()]) {
        let is_dense_ffn = matches!(block.body.ffn(), Some(Ffn::Dense(_)));
        let own: usize = block.body.linears().iter().map(|linear| linear.weight.bytes()).sum();
        bytes[usize::from(!is_dense_ffn)] += own as f64;
    }
    bytes
}
