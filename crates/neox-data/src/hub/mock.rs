//! An HTTP server on the loopback interface, for the hub's tests.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    /// The byte from which the body is wanted, if not the first.
    pub start: Option<usize>,
}

#[derive(Default)]
pub(super) struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: &'static str,
    /// Sends only so many bytes of the body.
    pub cut_at: Option<usize>,
    /// Stays connected afterwards, and silent.
    pub stalls: bool,
}

impl Reply {
    /// Closes the connection without a word.
    pub fn none() -> Self {
        Self::default()
    }

    pub fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

pub(super) struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Serves until the test process ends.
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&requests);
        thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut stream in listener.incoming().map(Result::unwrap) {
                let request = read_request(&stream);
                log.lock().unwrap().push(request.clone());
                let reply = answer(&request);
                stream.write_all(render(&request, &reply).as_bytes()).unwrap();
                if reply.stalls {
                    stalled.push(stream);
                }
            }
        });
        Self { address, requests }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn methods(&self) -> Vec<String> {
        self.requests().into_iter().map(|request| request.method).collect()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let start: Vec<_> = head[0].split(' ').collect();
    let authorization = head.iter().find_map(|line| line.strip_prefix("authorization: "));
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
    Request {
        start: range.map(|start| start.parse().unwrap()),
        method: start[0].to_owned(),
        path: start[1].to_owned(),
        authorization: authorization.map(str::to_owned),
    }
}

fn render(request: &Request, reply: &Reply) -> String {
    let Reply { status, body, .. } = reply;
    if *status == 0 {
        return String::new();
    }
    let mut text = format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\n");
    for (name, value) in &reply.headers {
        text += &format!("{name}: {value}\r\n");
    }
    let sent = if request.method == "HEAD" { 0 } else { reply.cut_at.unwrap_or(body.len()) };
    format!("{text}content-length: {}\r\n\r\n{}", body.len(), &body[..sent])
}
