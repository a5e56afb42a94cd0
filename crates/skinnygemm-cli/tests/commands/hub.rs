//! Models by their ids, from a mock of the hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::{command, folder_with, json_of, layers, model_files, model_layers};

type Files = Vec<(&'static str, Vec<u8>)>;

#[derive(Clone, Debug)]
struct Request {
    is_head: bool,
    path: String,
    token: Option<String>,
    from: Option<usize>,
}

impl Request {
    fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }
}

fn reply(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status}\r\n{headers}connection: close\r\n\r\n").as_bytes(), body].concat()
}

fn empty(status: &str, headers: &str) -> Vec<u8> {
    reply(status, &format!("{headers}content-length: 0\r\n"), b"")
}

/// As the hub answers when all is well.
fn serve(files: &Files, request: &Request) -> Vec<u8> {
    let Some((name, body)) = files.iter().find(|it| it.0 == request.file() && request.path.starts_with("/some/model/"))
    else {
        return empty("404 Not Found", "x-error-code: EntryNotFound\r\nx-repo-commit: abc123\r\n");
    };
    let (from, all) = (request.from.unwrap_or(0), body.len());
    let headers = format!(
        "etag: W/\"{}\"\r\nx-repo-commit: abc123\r\ncontent-length: {}\r\n",
        name.replace('.', "-"),
        all - from
    );
    match request.from {
        _ if request.is_head => reply("200 OK", &headers, b""),
        None => reply("200 OK", &headers, body),
        Some(_) => {
            reply("206 Partial", &format!("{headers}content-range: bytes {from}-{}/{all}\r\n", all - 1), &body[from..])
        }
    }
}

struct Mock {
    address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// It serves for as long as the tests run.
    fn new(mut answer: impl FnMut(&Request, &mut TcpStream) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = mock.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let lines: Vec<_> = lines.collect();
                let header = |name| lines.iter().find_map(|line| line.strip_prefix(name));
                let request = Request {
                    is_head: lines[0].starts_with("HEAD"),
                    path: lines[0].split(' ').nth(1).unwrap().into(),
                    token: header("authorization: Bearer ").map(String::from),
                    from: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
                };
                requests.lock().unwrap().push(request.clone());
                let bytes = answer(&request, &mut stream);
                let _may_have_given_up = stream.write_all(&bytes);
            }
        });
        mock
    }

    fn of(files: Files) -> Self {
        Self::new(move |request, _| serve(&files, request))
    }

    fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

/// A home folder with a cache in it.
struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(folder_with(&[]))
    }

    fn run(&self, hub: &str, id: &str, settings: &[(&str, &str)]) -> Output {
        let mut command = command(&format!("explain {id} --m 1 --json"), self.0.path(), &[]);
        command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", hub).env("HOME", self.0.path());
        for name in
            ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "HF_TOKEN_PATH"]
        {
            command.env_remove(name);
        }
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1").envs(settings.iter().copied()).output().unwrap()
    }

    #[track_caller]
    fn loads(&self, hub: &str, settings: &[(&str, &str)]) {
        assert_eq!(layers(&json_of(&self.run(hub, "some/model", settings))), model_layers());
    }

    #[track_caller]
    fn is_refused(&self, hub: &str, id: &str, cause: &str) {
        let output = self.run(hub, id, &[]);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{message}");
    }

    fn cache(&self) -> PathBuf {
        self.0.path().join("hf/hub/models--some--model")
    }

    #[track_caller]
    fn has_every_file(&self) {
        for (name, bytes) in model_files() {
            assert!(fs::read(self.cache().join("snapshots/abc123").join(name)).unwrap() == bytes, "{name}");
        }
    }
}

/// An address that was ours a moment ago, and where nothing listens now.
fn hub_that_is_down() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

#[test]
fn a_model_is_fetched_once() {
    let (user, hub) = (User::new(), Mock::of(model_files()));
    user.is_refused(&hub.address, "other/model", "has no safetensors model of that id");
    user.loads(&hub.address, &[]);
    user.has_every_file();
    let asked = hub.requests().len();
    user.loads(&hub.address, &[]);
    user.loads(&hub.address, &[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn a_gated_model_leaves_no_mark_and_loads_with_a_token() {
    for status in ["401 Unauthorized", "403 Forbidden"] {
        let hub = Mock::new(move |request, _| match request.token.as_deref() {
            None if request.file() != "config.json" => {
                empty(status, "x-error-code: GatedRepo\r\nx-repo-commit: abc123\r\n")
            }
            _ => serve(&model_files(), request),
        });
        let user = User::new();
        user.is_refused(&hub.address, "some/model", "needs an HF_TOKEN");
        assert!(user.cache().join("refs/main").exists() && !user.cache().join(".no_exist").exists());
        user.loads(&hub.address, &[("HF_TOKEN", "secret")]);
    }
}

#[test]
fn a_mark_that_is_wrong_blocks_nothing_and_goes() {
    let (user, hub) = (User::new(), Mock::of(model_files()));
    let marks = user.cache().join(".no_exist/abc123");
    [&marks, &user.cache().join("refs")].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(user.cache().join("refs/main"), "abc123").unwrap();
    model_files().into_iter().for_each(|(name, _)| fs::write(marks.join(name), "").unwrap());
    user.loads(&hub.address, &[]);
    assert_eq!(
        fs::read_dir(marks).unwrap().map(|it| it.unwrap().file_name()).collect::<Vec<_>>(),
        ["model.safetensors"]
    );
}

#[test]
fn a_cached_model_loads_while_the_hub_is_down() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/checkpoints/awq");
    let quantized = ["config.json", "model.safetensors"].map(|name| (name, fs::read(fixture.join(name)).unwrap()));
    let failing = Mock::new(|_, _| empty("503 Unavailable", "retry-after: 0\r\n"));
    for files in [quantized.into(), model_files()] {
        let (user, hub) = (User::new(), Mock::of(files));
        let expected = json_of(&user.run(&hub.address, "some/model", &[]));
        // Other tools download without asking for the files that are not there.
        fs::remove_dir_all(user.cache().join(".no_exist")).unwrap();
        for hub in [&hub_that_is_down(), &failing.address] {
            assert_eq!(json_of(&user.run(hub, "some/model", &[])), expected);
        }
        assert!(!user.cache().join(".no_exist").exists());
        fs::remove_file(user.cache().join("snapshots/abc123/config.json")).unwrap();
        user.is_refused(&hub_that_is_down(), "some/model", "\"config.json\" cannot be fetched");
    }
}

#[test]
fn a_download_that_stalls_or_breaks_off_goes_on() {
    for stalls in [true, false] {
        let (user, mut held) = (User::new(), Vec::new());
        let hub = Mock::new(move |request, stream| {
            let whole = serve(&model_files(), request);
            if request.is_head || request.file() != "b.safetensors" || request.from.is_some() {
                return whole;
            }
            held.extend(stalls.then(|| stream.try_clone().unwrap()));
            whole[..2000].into()
        });
        user.loads(&hub.address, &[]);
        user.has_every_file();
        assert_eq!(hub.requests().iter().filter(|it| it.from.is_some_and(|from| from > 1000)).count(), 1);
    }
}

#[test]
fn a_download_that_never_ends_is_given_up_and_continued_later() {
    let broken = Mock::new(|request, _| match serve(&model_files(), request) {
        whole if request.is_head || request.file() != "b.safetensors" => whole,
        _ if request.from.is_some() => Vec::new(),
        whole => whole[..2000].into(),
    });
    let (user, hub) = (User::new(), Mock::of(model_files()));
    user.is_refused(&broken.address, "some/model", "run again to continue it");
    user.loads(&hub.address, &[]);
    user.has_every_file();
    assert!(hub.requests().iter().any(|it| it.from.is_some()));
}

#[test]
fn bytes_without_the_checksum_are_not_kept() {
    let hub = Mock::new(|request, _| match request.is_head && request.file() == "a.safetensors" {
        true => empty(
            "302 Found",
            &format!("location: /x\r\nx-repo-commit: abc123\r\nx-linked-etag: {}\r\n", "0".repeat(64)),
        ),
        false => serve(&model_files(), request),
    });
    let user = User::new();
    user.is_refused(&hub.address, "some/model", "checksum");
    assert!(!user.cache().join("blobs").join("0".repeat(64)).exists());
}

#[test]
fn a_busy_hub_is_asked_again() {
    let mut is_busy = false;
    let hub = Mock::new(move |request, _| {
        is_busy = !is_busy;
        if is_busy { empty("429 Too Many Requests", "retry-after: 0\r\n") } else { serve(&model_files(), request) }
    });
    User::new().loads(&hub.address, &[]);
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let store = Mock::of(model_files());
    for start in ["", "//{own}", "http://{own}", &store.address] {
        let start = start.to_owned();
        let hub = Mock::new(move |request, stream| match request.path.strip_prefix("/renamed/") {
            Some(rest) => {
                let start = start.replace("{own}", &stream.local_addr().unwrap().to_string());
                empty("307 Moved", &format!("location: {start}/some/{rest}\r\n"))
            }
            None => serve(&model_files(), request),
        });
        let output = User::new().run(&hub.address, "renamed/model", &[("HF_TOKEN", "secret")]);
        assert_eq!(layers(&json_of(&output)), model_layers());
        assert!(hub.requests().iter().all(|it| it.token.as_deref() == Some("secret")));
    }
    assert!(!store.requests().is_empty() && store.requests().iter().all(|it| it.token.is_none()));
}

#[test]
fn paths_in_settings_are_expanded() {
    let (user, hub) = (User::new(), Mock::of(model_files()));
    fs::write(user.0.path().join("my token"), "secret\n").unwrap();
    user.loads(&hub.address, &[("HF_HOME", "~/hf"), ("HF_TOKEN_PATH", "$HOME/my token")]);
    user.has_every_file();
    user.loads(&hub_that_is_down(), &[("HF_HOME", "/nowhere"), ("HF_HUB_CACHE", "~/hf/hub")]);
    assert!(!user.0.path().join("~").exists() && hub.requests().iter().all(|it| it.token.as_deref() == Some("secret")));
}
