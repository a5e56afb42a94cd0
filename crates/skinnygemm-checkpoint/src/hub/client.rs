//! The two requests that fetch a file from the hub: a HEAD that describes it, and a GET.
//!
//! Hugging Face's hf-hub crate (1.0) cannot stand in for this. It sets no time limit on a body that stalls, does not go
//! on with a download that broke off, takes an absolute redirect on the hub's own host for the file itself, and does
//! not expand `~` in `HF_HOME`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::thread::sleep;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment;

pub(super) type Failure = Box<dyn std::error::Error>;

const CONNECT_TIME: Duration = Duration::from_secs(30);
/// A mirror may fetch the whole file before it answers a HEAD.
const ANSWER_TIME: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;
/// Of a request that the hub is too busy for, and of a download that brings nothing.
const MOST_ATTEMPTS: u32 = 4;
const LONGEST_WAIT_SECONDS: u64 = 60;

/// One version of one file. The commit and the tag are safe to use as file names.
pub(super) struct Description {
    pub commit: String,
    pub tag: String,
    /// The tag of a large file is the SHA-256 of its bytes.
    tag_is_checksum: bool,
    bytes: Option<u64>,
}

pub(super) enum Answer {
    File(Description),
    /// There is a commit only if the hub has said that this very one lacks the file.
    NoFile {
        commit: Option<String>,
    },
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn is_digest(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

fn digest(response: &Response<Body>, name: &str) -> Option<String> {
    Some(header(response, name)?.trim_start_matches("W/").trim_matches('"').to_owned()).filter(|it| is_digest(it))
}

/// The path of a file of a model at a revision.
pub(super) fn path_of(id: &str, revision: &str, name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-._".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!("/{id}/resolve/{revision}/{}", name.bytes().map(escape).collect::<String>())
}

/// The scheme, the host and the port.
fn origin(uri: &Uri) -> (Option<&str>, Option<String>, u16) {
    let usual_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    (uri.scheme_str(), uri.host().map(str::to_ascii_lowercase), uri.port_u16().unwrap_or(usual_port))
}

/// Where a redirect from `uri` leads.
fn target(uri: &Uri, location: &str) -> Result<Uri, Failure> {
    let (scheme, host) = (uri.scheme_str().unwrap_or_default(), uri.authority().map_or("", |it| it.as_str()));
    let folder = uri.path().rsplit_once('/').map_or("", |it| it.0);
    let text = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{folder}/{location}"),
    };
    Ok(text.parse()?)
}

fn refusal(status: StatusCode) -> Failure {
    // The hub answers 401 for a model that does not exist, as well as for a private one.
    let hint = "; there is no such model, or it is gated or private and needs an HF_TOKEN that has access";
    format!("the answer was {status}{}", if matches!(status.as_u16(), 401 | 403) { hint } else { "" }).into()
}

fn checksum(file: &mut File) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Client {
    pub(super) fn new() -> Self {
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange, which no hub requires")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(RootCerts::PlatformVerifier);
        // Redirects are followed here, so that the token goes to the hub alone.
        let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false).max_redirects(0);
        let agent = config.timeout_connect(Some(CONNECT_TIME)).build().into();
        Self { agent, endpoint: environment::endpoint().trim_end_matches('/').into(), token: environment::token() }
    }

    /// Waits and asks again while the server is too busy. `from` is the first byte that is wanted.
    fn ask(&self, method: &Method, uri: &Uri, from: u64) -> Result<Response<Body>, Failure> {
        let token = self.token.as_ref().filter(|_| self.endpoint.parse().is_ok_and(|hub| origin(&hub) == origin(uri)));
        let patience = if method == Method::HEAD { ANSWER_TIME } else { environment::stall_time() };
        for attempt in 1.. {
            let headers = [
                token.map(|token| ("authorization", format!("Bearer {token}"))),
                (from > 0).then(|| ("range", format!("bytes={from}-"))),
                Some(("accept-encoding", "identity".into())),
            ];
            let request = Request::builder().method(method).uri(uri);
            let request = headers.into_iter().flatten().fold(request, |it, (name, value)| it.header(name, value));
            let request = self.agent.configure_request(request.body(())?).timeout_per_read(Some(patience)).build();
            let response = self.agent.run(request)?;
            if attempt == MOST_ATTEMPTS || !matches!(response.status().as_u16(), 429 | 500 | 502..=504) {
                return Ok(response);
            }
            let asked = header(&response, "retry-after").and_then(|seconds| seconds.trim().parse().ok());
            sleep(Duration::from_secs(asked.unwrap_or(1 << (attempt - 1)).min(LONGEST_WAIT_SECONDS)));
        }
        unreachable!("the last attempt returns")
    }

    /// Follows redirects. One that leads to the bytes of a large file describes that itself, which is all that a HEAD
    /// wants.
    fn fetch(&self, method: Method, path: &str, from: u64) -> Result<Response<Body>, Failure> {
        let mut uri: Uri = format!("{}{path}", self.endpoint).parse()?;
        for _ in 0..MOST_REDIRECTS {
            let response = self.ask(&method, &uri, from)?;
            let is_enough = method == Method::HEAD && header(&response, "x-linked-etag").is_some();
            match header(&response, "location").filter(|_| response.status().is_redirection() && !is_enough) {
                Some(location) => uri = target(&uri, location)?,
                None => return Ok(response),
            }
        }
        Err("there were too many redirects".into())
    }

    pub(super) fn describe(&self, path: &str) -> Result<Answer, Failure> {
        let response = self.fetch(Method::HEAD, path, 0)?;
        let (status, commit) = (response.status(), digest(&response, "x-repo-commit"));
        if status == StatusCode::NOT_FOUND {
            let is_of_file = header(&response, "x-error-code") == Some("EntryNotFound");
            return Ok(Answer::NoFile { commit: commit.filter(|_| is_of_file) });
        }
        if status.as_u16() >= 400 {
            return Err(refusal(status));
        }
        let length = header(&response, "content-length").filter(|_| status.is_success());
        let linked = digest(&response, "x-linked-etag");
        Ok(Answer::File(Description {
            commit: commit.ok_or("the answer names no commit")?,
            tag_is_checksum: linked.as_ref().is_some_and(|tag| tag.len() == 64),
            tag: linked.or(digest(&response, "etag")).ok_or("the answer has no ETag")?,
            bytes: header(&response, "x-linked-size").or(length).and_then(|bytes| bytes.parse().ok()),
        }))
    }

    /// One request. The inner error is one of the connection, after which another may go on.
    fn go_on(&self, path: &str, bytes: Option<u64>, file: &mut File) -> Result<Result<(), Failure>, Failure> {
        let present = Some(file.seek(io::SeekFrom::End(0))?).filter(|&it| bytes.is_some_and(|bytes| it < bytes));
        let response = match self.fetch(Method::GET, path, present.unwrap_or(0)) {
            Ok(response) => response,
            Err(cause) => return Ok(Err(cause)),
        };
        let goes_on = |range: &str| present.is_some_and(|from| range.starts_with(&format!("bytes {from}-")));
        match response.status() {
            StatusCode::PARTIAL_CONTENT if header(&response, "content-range").is_some_and(goes_on) => {}
            StatusCode::PARTIAL_CONTENT => return Ok(Err(file.set_len(0).map(|()| "another part came".into())?)),
            StatusCode::OK => file.set_len(0).and_then(|()| file.rewind())?,
            status => return Err(refusal(status)),
        }
        let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {msg}")?;
        let name = path.rsplit('/').next().unwrap_or_default().to_owned();
        let bar = ProgressBar::new(bytes.unwrap_or(0)).with_style(style).with_message(name);
        let mut body = bar.with_position(file.stream_position()?).wrap_read(response.into_body().into_reader());
        let copied = io::copy(&mut body, file);
        let is_whole = bytes.is_none_or(|bytes| file.stream_position().is_ok_and(|got| got == bytes));
        Ok(copied.map_err(Failure::from).and_then(|_| if is_whole { Ok(()) } else { Err("its size is wrong".into()) }))
    }

    /// Completes `file`, which may hold the start of the bytes already.
    pub(super) fn download(&self, path: &str, wanted: &Description, file: &mut File) -> Result<(), Failure> {
        let (mut most, mut attempts) = (0, 0);
        while let Err(cause) = self.go_on(path, wanted.bytes, file)? {
            let got = file.metadata()?.len();
            (most, attempts) = if got > most { (got, 1) } else { (most, attempts + 1) };
            if attempts == MOST_ATTEMPTS {
                return Err(
                    format!("the download stopped after {got} bytes ({cause}); run again to continue it").into()
                );
            }
        }
        if wanted.tag_is_checksum && checksum(file)? != wanted.tag {
            file.set_len(0)?;
            return Err("the bytes that came do not have the checksum that the hub gave; run again".into());
        }
        Ok(())
    }
}
