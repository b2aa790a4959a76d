//! Downloads, against a small hub of our own on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_base::Result;
use hearth_tools::hub::{Hub, Snapshot, Want};
use hearth_tools::resolve::runnable;
use serde_json::json;
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";
const PREDICTOR: &str = "model_0.pt";

fn checkpoint() -> PathBuf {
    crate::harness::fixture("checkpoints/qwen2")
}

#[derive(Default)]
struct State {
    /// `METHOD PATH RANGE` for each request so far.
    requests: Vec<String>,
    token: Option<&'static str>,
    /// Every answer with the weights stops after this many bytes.
    cut_after: Option<usize>,
    weights_etag: Option<String>,
    /// The weights are said to have 60 GB, which the storage does not serve.
    huge: bool,
    down: bool,
    /// This many requests are told to come back later.
    busy: usize,
    /// A transfer that is cut stays open and silent. These are those connections.
    stalled: Option<Vec<TcpStream>>,
}

struct MockHub {
    state: Arc<Mutex<State>>,
    hub: Hub,
    folder: TempDir,
}

impl MockHub {
    fn start(state: State) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let folder = TempDir::new().unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Hub {
            endpoint,
            cache: folder.path().join("hub"),
            token: None,
            offline: false,
            timeout: Duration::from_secs(60),
            backoff: Duration::from_millis(1),
        };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &shared)));
        Self { state, hub, folder }
    }

    fn fetch(&self, name: &str) -> Result<Snapshot> {
        self.hub.fetch(&name.parse()?, Want::Checkpoint, &|_, done, total| assert!(done <= total))
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let from = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let mut state = state.lock().unwrap();
    state.requests.push(format!("{method} {path} {from}"));

    let file = path.strip_prefix(&format!("/owner/tiny/resolve/{COMMIT}/"));
    let (status, headers, body) = if state.down {
        (503, String::new(), Vec::new())
    } else if state.busy > 0 {
        state.busy -= 1;
        (429, if state.busy == 0 { "Retry-After: 0\r\n".into() } else { String::new() }, Vec::new())
    } else if state.token.is_some_and(|token| header("authorization: bearer ").as_deref() != Some(token)) {
        (401, String::new(), Vec::new())
    } else if path == "/api/models/owner/tiny/revision/main" {
        let files =
            ["config.json", "tokenizer.json", WEIGHTS, "pytorch_model.bin", "../Pooling/config.json", PREDICTOR];
        let listing = json!({"sha": COMMIT, "siblings": files.map(|file| json!({"rfilename": file}))});
        (200, String::new(), listing.to_string().into_bytes())
    } else if file == Some(WEIGHTS) {
        // Large files are described by a redirect to their storage.
        let (etag, size) =
            (state.weights_etag.as_deref().unwrap_or("weights"), checkpoint().join(WEIGHTS).metadata().unwrap().len());
        let size = if state.huge { 60_000_000_000 } else { size };
        (302, format!("Location: /storage\r\nX-Linked-ETag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n"), Vec::new())
    } else if file == Some(PREDICTOR) {
        (200, "ETag: \"predictor\"\r\n".into(), b"weights".to_vec())
    } else if path == "/storage" && !state.huge {
        (if from > 0 { 206 } else { 200 }, String::new(), fs::read(checkpoint().join(WEIGHTS)).unwrap().split_off(from))
    } else if let Some(file) = file {
        (200, format!("ETag: W/\"tag-{file}\"\r\n"), fs::read(checkpoint().join(file)).unwrap())
    } else {
        (404, String::new(), Vec::new())
    };
    let limit = if method == "HEAD" { Some(0) } else { state.cut_after.filter(|_| path == "/storage") };
    let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    // One write, because a client may hang up as soon as it has seen enough.
    stream.write_all(&[head.as_bytes(), &body[..limit.unwrap_or(usize::MAX).min(body.len())]].concat()).unwrap();
    state.stalled.iter_mut().filter(|_| path == "/storage").for_each(|open| open.push(stream.try_clone().unwrap()));
}

fn assert_whole(snapshot: &Snapshot) {
    for file in ["config.json", "tokenizer.json", WEIGHTS] {
        assert!(fs::read(snapshot.folder.join(file)).unwrap() == fs::read(checkpoint().join(file)).unwrap(), "{file}");
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_layout() {
    let mock = MockHub::start(State::default());
    let snapshot = mock.fetch("owner/tiny").unwrap();
    assert_whole(&snapshot);
    let repository = mock.hub.cache.join("models--owner--tiny");
    assert_eq!(snapshot.folder, repository.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    #[cfg(unix)]
    assert_eq!(fs::read_link(snapshot.folder.join(WEIGHTS)).unwrap(), PathBuf::from("../../blobs/weights"));
    assert!(!mock.take_requests().iter().any(|request| request.contains("pytorch") || request.contains("Pooling")));

    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert_eq!(mock.take_requests(), ["GET /api/models/owner/tiny/revision/main 0"]);
}

#[test]
fn the_cache_answers_when_offline_or_when_the_hub_is_down() {
    let mut mock = MockHub::start(State::default());
    mock.hub.offline = true;
    assert!(mock.fetch("owner/tiny").unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
    assert!(mock.take_requests().is_empty());
    mock.hub.offline = false;
    mock.fetch("owner/tiny").unwrap();

    mock.state.lock().unwrap().down = true;
    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert!(mock.fetch("owner/other").unwrap_err().to_string().contains("503"));
    mock.take_requests();
    mock.hub.offline = true;
    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert!(mock.take_requests().is_empty());
}

#[test]
fn a_broken_transfer_resumes_and_a_stuck_one_fails() {
    let mock = MockHub::start(State { cut_after: Some(0), ..State::default() });
    assert!(mock.fetch("owner/tiny").unwrap_err().to_string().contains("broke off"));
    mock.state.lock().unwrap().cut_after = Some(10_000);
    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert!(mock.take_requests().contains(&"GET /storage 50000".to_owned()));
}

#[test]
fn a_damaged_file_or_an_unusable_etag_never_enters_the_cache() {
    for (etag, cause) in [("0".repeat(64), "SHA-256"), ("../outside".into(), "ETag")] {
        let mock = MockHub::start(State { weights_etag: Some(etag), ..State::default() });
        assert!(mock.fetch("owner/tiny").unwrap_err().to_string().contains(cause));
        let blobs = fs::read_dir(mock.hub.cache.join("models--owner--tiny/blobs")).unwrap();
        assert!(blobs.map(|blob| blob.unwrap().file_name()).all(|name| name.to_string_lossy().starts_with("tag-")));
    }
}

#[test]
fn refusals_say_what_to_do() {
    let mut mock = MockHub::start(State { token: Some("test-token"), ..State::default() });
    assert!(mock.fetch("owner/tiny").unwrap_err().to_string().contains("HF_TOKEN"));
    mock.hub.token = Some("test-token".into());
    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert!(mock.fetch("owner/absent").unwrap_err().to_string().contains("no such model"));
    // What is in the cache needs no permission.
    mock.hub.token = None;
    assert_whole(&mock.fetch("owner/tiny").unwrap());
}

#[test]
fn a_file_over_50_gb_is_left_to_the_hubs_own_client() {
    let mock = MockHub::start(State { huge: true, ..State::default() });
    assert!(mock.fetch("owner/tiny").unwrap_err().to_string().contains("`hf download`"));
}

#[test]
fn predictors_are_downloaded_without_the_other_weights() {
    let mock = MockHub::start(State::default());
    let snapshot = mock.hub.fetch(&"owner/tiny".parse().unwrap(), Want::Predictors, &|_, _, _| {}).unwrap();
    assert_eq!(fs::read(snapshot.folder.join(PREDICTOR)).unwrap(), b"weights");
    assert!(!snapshot.folder.join(WEIGHTS).exists());
}

#[test]
fn a_converted_model_needs_no_hub() {
    let mock = MockHub::start(State::default());
    let get = || {
        runnable(&mock.hub, &"owner/tiny".parse().unwrap(), &mock.folder.path().join("converted"), &|_, _, _| {})
            .unwrap()
    };
    let file = get();
    assert!(fs::read(&file).unwrap().starts_with(b"GGUF"));
    mock.take_requests();
    assert_eq!(get(), file);
    assert!(mock.take_requests().is_empty());
}

#[test]
fn a_busy_hub_is_asked_again_after_waits_that_double() {
    let mut mock = MockHub::start(State { busy: 4, ..State::default() });
    mock.hub.backoff = Duration::from_millis(20);
    let started = std::time::Instant::now();
    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert!(started.elapsed() >= Duration::from_millis(20 + 40 + 80));
    let endless = MockHub::start(State { busy: 99, ..State::default() });
    assert!(endless.fetch("owner/tiny").unwrap_err().to_string().contains("429"));
}

#[test]
fn a_transfer_that_stalls_is_cut_and_resumed() {
    let mut mock = MockHub::start(State { cut_after: Some(50_000), stalled: Some(Vec::new()), ..State::default() });
    mock.hub.timeout = Duration::from_millis(300);
    assert_whole(&mock.fetch("owner/tiny").unwrap());
    assert!(mock.take_requests().contains(&"GET /storage 50000".to_owned()));
}
