//! The command as a user meets it: its output, its errors and its exit status.

mod run_tests;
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
    // One layer's room goes to streaming the others for prompts.
    assert_eq!(dense["offloaded_layers"].as_u64().unwrap() + 1, hybrid["offloaded_layers"]);
    assert!(dense["estimated_tokens_per_second"]["hybrid"].is_null());
    assert!(all_on(&plan("powerinfer", "0"), "cpu") && all_on(&plan("powerinfer", "24G"), "gpu"));

    std::fs::write(folder.path().join("activation/activation_11.pt"), "PK\x03\x04").unwrap();
    let output = hearth(folder.path(), &["plan", "synthetic.powerinfer.gguf"]).output().unwrap();
    let (text, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(text.contains("by a guess") && text.contains("Estimated tokens/s, not measured"), "{text}");
    assert!(log.contains("activation_11.pt: the archive is damaged or cut short") && log.lines().count() == 1, "{log}");
}

#[test]
fn inspect_says_whether_a_file_will_run_and_doctor_describes_the_cpu() {
    let folder = TempDir::new().unwrap();
    let run = |arguments: &[&str]| succeeds(&mut hearth(folder.path(), arguments));
    assert!(run(&["inspect", &fixture("llama.powerinfer.gguf")]).contains("\nruns          yes\n"));
    run(&["convert", &fixture("checkpoints/t5"), "-o", "t5.gguf"]);
    assert!(run(&["inspect", "t5.gguf"]).contains("stay on the CPU"));
    let scalar = succeeds(hearth(folder.path(), &["inspect", "t5.gguf"]).env("HEARTH_ISA", "scalar"));
    assert!(scalar.contains("no vector instructions"), "{scalar}");

    // The names keep their lengths, so the file stays well formed.
    let mut bytes = std::fs::read(fixture("llama.powerinfer.gguf")).unwrap();
    let at = bytes.windows(11).position(|name| name == b"output_norm").unwrap();
    bytes[at..at + 3].copy_from_slice("\x1b\u{9b}".as_bytes());
    std::fs::write(folder.path().join("odd.gguf"), bytes).unwrap();
    let (text, json) = (run(&["inspect", "odd.gguf", "--tensors"]), run(&["inspect", "odd.gguf", "--json"]));
    assert!(text.contains("runs          no: ") && text.contains("output_norm"), "{text}");
    assert!(!(text + &json).contains(['\x1b', '\u{9b}']) && json.contains("\\u001b\\u009bput_norm"));
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["runs"], false);

    let doctor = run(&["doctor", "--no-timing"]);
    assert!(["CPU kernels", "threads", "memory", "huge pages"].iter().all(|label| doctor.contains(label)), "{doctor}");
}

#[test]
fn a_relu_falcon_is_known_by_its_name_and_blank_lines_end_a_vocabulary() {
    let folder = TempDir::new().unwrap();
    let run = |arguments: &[&str]| succeeds(&mut hearth(folder.path(), arguments));
    let copy = |from: &str, to: &str| {
        let target = folder.path().join(to);
        std::fs::create_dir(&target).unwrap();
        let files = std::fs::read_dir(fixture(from)).unwrap().map(Result::unwrap).filter(|it| it.path().is_file());
        for file in files {
            std::fs::copy(file.path(), target.join(file.file_name())).unwrap();
        }
        target
    };
    for (name, activation) in [("Falcon-40B", "gelu"), ("ReluFalcon-40B", "relu")] {
        let path = copy("checkpoints/falcon", name).join("config.json");
        let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        config["activation"].take();
        std::fs::write(path, config.to_string()).unwrap();
        run(&["convert", name, "-o", "falcon.gguf"]);
        let report: serde_json::Value = serde_json::from_str(&run(&["inspect", "falcon.gguf", "--json"])).unwrap();
        assert_eq!(report["metadata"]["hearth.ffn_activation"], activation);
    }

    let checkpoint = copy("checkpoints/qwen2", "words");
    std::fs::remove_file(checkpoint.join("tokenizer.json")).unwrap();
    let config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(checkpoint.join("config.json")).unwrap()).unwrap();
    let words: String = (0..config["vocab_size"].as_u64().unwrap()).map(|id| format!("word{id}\n")).collect();
    let [clean, padded] = ["", "\n\r\n\n"].map(|end| {
        std::fs::write(checkpoint.join("vocab.txt"), words.clone() + end).unwrap();
        run(&["convert", "words", "-o", "words.gguf"]);
        std::fs::read(folder.path().join("words.gguf")).unwrap()
    });
    assert!(clean == padded);
}

#[test]
fn a_socks_proxy_is_used() {
    use std::io::Read;
    let (folder, proxy) = (TempDir::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = hearth(folder.path(), &["inspect", "owner/name"]);
    for name in ["HF_HUB_OFFLINE", "NO_PROXY", "no_proxy", "HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"] {
        command.env_remove(name);
    }
    // The hub's address is the proxy's own, in a spelling that is not exempt from proxies.
    let port = proxy.local_addr().unwrap().port();
    command.env("ALL_PROXY", format!("socks5h://127.0.0.1:{port}")).env("HF_ENDPOINT", format!("http://127.1:{port}"));
    let (mut child, mut greeting) = (command.stderr(Stdio::null()).spawn().unwrap(), [0]);
    let read = proxy.accept().unwrap().0.read_exact(&mut greeting);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(read.is_ok() && greeting == [5]);
}

#[test]
fn predictors_are_asked_for_first_and_a_silent_hub_times_out() {
    let (folder, hub) = (TempDir::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = hearth(folder.path(), &["convert", "owner/model", "--predictors", "owner/guesser", "-o", "x"]);
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "soon");
    let warned = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(warned.contains("HF_HUB_DOWNLOAD_TIMEOUT is not used: 'soon'"), "{warned}");

    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    let mut child = command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1").stderr(Stdio::null()).spawn().unwrap();
    // The hub never answers, so the request ends when the command hangs up. Its default would outlast this wait.
    let connection = hub.accept().unwrap().0;
    connection.set_read_timeout(Some(std::time::Duration::from_secs(25))).unwrap();
    let request = std::io::read_to_string(connection);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(request.unwrap().starts_with("GET /api/models/owner/guesser/"));
}
