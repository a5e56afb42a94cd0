//! The two requests that fetch a file from the hub.
//!
//! A file is described by a HEAD request, as in Hugging Face's Python client. The blocking client of the hf-hub crate
//! asks with a ranged GET instead, which mirrors answer without the ETag.

use std::fs::File;
use std::io::{self, Seek};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

pub(super) type Failure = Box<dyn std::error::Error>;

const CONNECT_TIME: Duration = Duration::from_secs(30);
/// A mirror may fetch the whole file before it answers.
const ANSWER_TIME: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;

/// One version of one file. The commit and the tag are safe to use as file names.
pub(super) struct Description {
    pub commit: String,
    pub tag: String,
    pub bytes: Option<u64>,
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

/// The path of a file of a model at a revision.
pub(super) fn path_of(id: &str, revision: &str, name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-._".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!("/{id}/resolve/{revision}/{}", name.bytes().map(escape).collect::<String>())
}

impl Client {
    pub(super) fn new(endpoint: &str, token: Option<String>) -> Self {
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange, which no hub requires")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIME));
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').into(), token }
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// `None` if the hub has no such file, or hides it.
    pub(super) fn describe(&self, path: &str) -> Result<Option<Description>, Failure> {
        let mut path = path.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let request = self.authorized(self.agent.head(format!("{}{path}", self.endpoint)));
            let response = request.config().max_redirects(0).timeout_global(Some(ANSWER_TIME)).build().call()?;
            let (status, header) = (response.status(), |name| header(&response, name));
            match (status.as_u16(), header("location")) {
                // The hub answers 401 for a model that does not exist, as well as for a private one.
                (401 | 403 | 404, _) => return Ok(None),
                (400.., _) => return Err(format!("the answer was {status}").into()),
                // A model that was renamed. A redirect to another host leads to the bytes, and describes them itself.
                (300.., Some(next)) if next.starts_with('/') && !next.starts_with("//") => path = next.into(),
                _ => {
                    let digest = |name| header(name).map(|it| it.trim_start_matches("W/").trim_matches('"'));
                    let digest = |name| digest(name).filter(|it| is_digest(it)).map(String::from);
                    let bytes = header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
                    return Ok(Some(Description {
                        commit: digest("x-repo-commit").ok_or("the answer names no commit")?,
                        tag: digest("x-linked-etag").or(digest("etag")).ok_or("the answer has no ETag")?,
                        bytes: bytes.and_then(|bytes| bytes.parse().ok()),
                    }));
                }
            }
        }
        Err("there were too many redirects".into())
    }

    /// Completes `file`, which may hold the start of the bytes already.
    pub(super) fn download(&self, path: &str, bytes: Option<u64>, file: &mut File) -> Result<(), Failure> {
        let present = file.seek(io::SeekFrom::End(0))?;
        let mut request = self.authorized(self.agent.get(format!("{}{path}", self.endpoint)));
        if bytes.is_some_and(|bytes| (1..bytes).contains(&present)) {
            request = request.header("range", format!("bytes={present}-"));
        }
        let response = request.call()?;
        match response.status() {
            StatusCode::PARTIAL_CONTENT => {}
            StatusCode::OK => file.set_len(0).and_then(|()| file.rewind())?,
            status => return Err(format!("the answer was {status}").into()),
        }
        let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {msg}")?;
        let name = path.rsplit('/').next().unwrap_or_default().to_owned();
        let bar = ProgressBar::new(bytes.unwrap_or(0)).with_style(style).with_message(name);
        let copied = io::copy(
            &mut bar.with_position(file.stream_position()?).wrap_read(response.into_body().into_reader()),
            file,
        );
        let got = file.stream_position()?;
        if copied.is_err() || bytes.is_some_and(|bytes| bytes != got) {
            let cause = copied.err().map_or(String::new(), |cause| format!(" ({cause})"));
            return Err(format!("the download stopped after {got} bytes{cause}; run again to continue it").into());
        }
        Ok(())
    }
}
