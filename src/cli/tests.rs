//! The command as a user meets it: its output, its errors and its exit status.

mod sparsify_tests;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

const HEARTH: &str = env!("CARGO_BIN_EXE_hearth");

fn fixture(name: &str) -> String {
    let path: PathBuf = [env!("CARGO_MANIFEST_DIR"), "../../tests/fixtures", name].iter().collect();
    path.to_str().unwrap().to_owned()
}

/// The command, with no way to reach a hub or the user's caches.
fn hearth(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(HEARTH);
    command.args(arguments).current_dir(folder).stdin(Stdio::null());
    command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", folder).env("XDG_CACHE_HOME", folder).env_remove("HF_HUB_CACHE");
    command
}

fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn assert_fails_with(output: &Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.starts_with("hearth: ") && message.contains(cause) && message.lines().count() == 1, "{message}");
    assert!(output.stdout.is_empty());
}

#[test]
fn convert_then_quantize_then_inspect() {
    let folder = TempDir::new().unwrap();
    let run = |arguments: &[&str]| succeeds(&mut hearth(folder.path(), arguments));
    run(&["convert", &fixture("checkpoints/llama"), "-o", "big.gguf", "--type", "bf16"]);
    run(&["quantize", "big.gguf", "-o", "small.gguf", "--type", "Q8_0"]);
    let report: serde_json::Value = serde_json::from_str(&run(&["inspect", "small.gguf", "--json"])).unwrap();
    assert_eq!(report["metadata"]["llama.block_count"], 2);
    assert_eq!(report["metadata"]["llama.attention.layer_norm_rms_epsilon"], 1e-6);
    assert_eq!(report["metadata"]["tokenizer.ggml.tokens"][2], "</s>");
    let embeddings = report["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == "token_embd.weight");
    assert_eq!(embeddings.unwrap()["type"], "Q8_0");
    let text = run(&["inspect", "small.gguf", "--tensors"]);
    assert!(text.contains("architecture  llama") && text.contains("blk.1.ffn_down.weight"), "{text}");
}

#[test]
fn an_error_is_one_line() {
    let folder = TempDir::new().unwrap();
    let (model, text) = (fixture("llama.powerinfer.gguf"), fixture("tokens.txt"));
    let cases: [(&[&str], &str); 7] = [
        (&["inspect", "models/absent.gguf"], "no such file"),
        (&["inspect", "two\nlines"], "no such file"),
        (&["inspect", &text], "tokens.txt"),
        (&["inspect", "."], "is a folder"),
        (&["convert", ".", "-o", "out.gguf"], "no config.json"),
        (&["convert", "owner/model", "-o", "out.gguf"], "HF_HUB_OFFLINE"),
        (&["quantize", &model, "-o", "absent/out.gguf", "--type", "q4_0"], "cannot write absent/out.gguf"),
    ];
    for (arguments, cause) in cases {
        assert_fails_with(&hearth(folder.path(), arguments).output().unwrap(), cause);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_closed_pipe_is_quiet() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let folder = TempDir::new().unwrap();
    let output =
        hearth(folder.path(), &["inspect", &fixture("llama.powerinfer.gguf")]).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

/// A limit on file size fails a write just as a full disk does.
#[cfg(unix)]
#[test]
fn a_failed_write_leaves_no_output() {
    let folder = TempDir::new().unwrap();
    let script = r#"trap '' XFSZ; ulimit -f 64; exec "$0" quantize "$1" -o out.gguf --type q4_0"#;
    let mut command = Command::new("sh");
    command.args(["-c", script, HEARTH, &fixture("llama.powerinfer.gguf")]).current_dir(folder.path());
    assert_fails_with(&command.output().unwrap(), "cannot write out.gguf");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_header_and_its_profile_are_enough_to_plan() {
    let folder = TempDir::new().unwrap();
    let run = |line: &str| succeeds(&mut hearth(folder.path(), &line.split(' ').collect::<Vec<_>>()));
    let plan = |twin: &str, budget: &str| -> serde_json::Value {
        let line = format!("plan synthetic.{twin}.gguf --vram-budget {budget} --context 256 --ubatch 32 --json");
        serde_json::from_str(&run(&line)).unwrap()
    };
    let all_on =
        |plan: &serde_json::Value, place| plan["layers"].as_array().unwrap().iter().all(|l| l["place"] == place);
    run("synth . --preset 7b --header-only");

    let hybrid = plan("powerinfer", "2.5G");
    let number = |path| hybrid.pointer(path).unwrap().as_f64().unwrap();
    assert!(all_on(&hybrid, "split") && hybrid["profiled"] == true, "{hybrid}");
    assert!((0.99..=1.0).contains(&(number("/gpu_bytes/total") / number("/budget_bytes"))));
    // The hottest fifth has 55% of the activations, and somewhat more than a fifth fits.
    assert!((0.55..0.8).contains(&number("/activation_share_on_gpu")), "{hybrid}");
    assert!(number("/estimated_tokens_per_second/hybrid") > number("/estimated_tokens_per_second/layer_offload"));

    let dense = plan("dense", "2.5G");
    assert_eq!(dense["offloaded_layers"], hybrid["offloaded_layers"]);
    assert!(dense["estimated_tokens_per_second"]["hybrid"].is_null());
    assert!(all_on(&plan("powerinfer", "0"), "cpu") && all_on(&plan("powerinfer", "24G"), "gpu"));

    std::fs::write(folder.path().join("activation/activation_11.pt"), "PK\x03\x04").unwrap();
    let output = hearth(folder.path(), &["plan", "synthetic.powerinfer.gguf"]).output().unwrap();
    let (text, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(text.contains("by a guess") && text.contains("Estimated tokens/s, not measured"), "{text}");
    assert!(log.contains("activation_11.pt: the file is cut short") && log.lines().count() == 1, "{log}");
}

/// A tiny random model, whose text is meaningless but repeatable.
fn with_model() -> TempDir {
    let folder = TempDir::new().unwrap();
    succeeds(&mut hearth(folder.path(), &["convert", &fixture("checkpoints/mistral"), "-o", "model.gguf"]));
    folder
}

/// Runs the model greedily with `input` piped in, and returns its stdout and stderr.
fn run_model(folder: &TempDir, arguments: &[&str], input: &str) -> (String, String) {
    let piped = folder.path().join("input.txt");
    std::fs::write(&piped, input).unwrap();
    let mut command = hearth(folder.path(), &["run", "model.gguf", "--temperature", "0", "--threads", "1"]);
    let output = command.args(arguments).stdin(std::fs::File::open(piped).unwrap()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_prompt_may_be_an_argument_or_piped() {
    let folder = with_model();
    let (text, notes) = run_model(&folder, &["free of\ncharge", "-n", "12"], "");
    assert!(text.len() > 12 && notes.starts_with("[12 tokens at ") && notes.lines().count() == 1, "{text}{notes}");
    assert_eq!(run_model(&folder, &["-n", "12"], "\u{feff}free of\r\ncharge\r\n").0, text);
    assert_ne!(run_model(&folder, &["another", "-n", "12"], "").0, text);
}

#[test]
fn a_full_context_forgets_its_past_and_goes_on() {
    let folder = with_model();
    let (_, notes) = run_model(&folder, &["free", "--context", "16", "-n", "40"], "");
    assert!(notes.contains("older half was forgotten") && notes.contains("[40 tokens"), "{notes}");

    let (_, notes) = run_model(&folder, &["--chat", "--template", "vicuna", "-n", "4"], &"the Software\n\n".repeat(8));
    assert!(notes.contains("turns are forgotten") && notes.matches("tokens/s]").count() == 8, "{notes}");

    let mut command = hearth(folder.path(), &["run", "model.gguf", &"long ".repeat(20), "--context", "16"]);
    assert_fails_with(&command.output().unwrap(), "raise --context");
}

#[test]
fn a_chat_remembers_its_turns() {
    let folder = with_model();
    let chat = |input| run_model(&folder, &["--chat", "--template", "vicuna", "-n", "8"], input).0;
    let (first, second, both) = (chat("one\n"), chat("two\n"), chat("one\ntwo\n"));
    assert_ne!(both.strip_prefix(&first).unwrap(), second);
}
