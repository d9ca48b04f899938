//! A backend on a raw socket. GETs are answered from its pages, and POSTs by its script.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use socket2::{Domain, Socket, Type};

use super::call::Seen;
use super::face::TOKENIZE;
use super::wire::{self, Head};
use super::{Call, Face, PATIENCE};

type Script = Arc<dyn Fn(Call) + Send + Sync>;

pub struct Mock {
    pub name: &'static str,
    pub address: SocketAddr,
    socket: Socket,
    state: Arc<Mutex<State>>,
}

struct State {
    /// `None` never answers.
    pages: HashMap<&'static str, Option<(u16, String)>>,
    script: Script,
    seen: Vec<Seen>,
}

impl Mock {
    pub fn new(name: &'static str, face: Face) -> Self {
        let mock = Self::closed(name, face);
        mock.open();
        mock
    }

    /// Generic backends with these names.
    pub fn fleet<const N: usize>(names: [&'static str; N]) -> [Self; N] {
        names.map(|name| Self::new(name, Face::Generic))
    }

    /// It holds its port, and refuses connections until [`Self::open`].
    pub fn closed(name: &'static str, face: Face) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        let pages = face.pages().into_iter().map(|(path, body)| (path, Some((200, body))));
        let state = State { pages: pages.collect(), script: Arc::new(Call::ok), seen: Vec::new() };
        Self { name, address, socket, state: Arc::new(Mutex::new(state)) }
    }

    pub fn open(&self) {
        self.socket.listen(128).unwrap();
        let (listener, name) = (self.socket.try_clone().unwrap(), self.name);
        let state = Arc::downgrade(&self.state);
        thread::spawn(move || {
            for connection in 0.. {
                let Ok((socket, _)) = listener.accept() else { return };
                let state = state.clone();
                thread::spawn(move || serve(name, connection, socket.into(), &state));
            }
        });
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn page(&self, path: &'static str, status: u16, body: impl ToString) {
        self.state.lock().unwrap().pages.insert(path, Some((status, body.to_string())));
    }

    pub fn stall(&self, path: &'static str) {
        self.state.lock().unwrap().pages.insert(path, None);
    }

    pub fn answer(&self, script: impl Fn(Call) + Send + Sync + 'static) {
        self.state.lock().unwrap().script = Arc::new(script);
    }

    /// Every request so far, probes included.
    pub fn seen(&self) -> Vec<Seen> {
        self.state.lock().unwrap().seen.clone()
    }

    /// Those that ask for more than a count of tokens.
    pub fn posts(&self) -> Vec<Seen> {
        let is_work = |seen: &Seen| seen.head.start[0] == "POST" && seen.path() != TOKENIZE;
        self.seen().into_iter().filter(is_work).collect()
    }

    pub fn hits(&self, path: &str) -> usize {
        self.state.lock().unwrap().seen.iter().filter(|seen| seen.path() == path).count()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        // Ends the thread that waits in `accept`.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

fn serve(
    backend: &'static str,
    connection: usize,
    socket: TcpStream,
    state: &Weak<Mutex<State>>,
) -> Option<()> {
    let mut wire = wire::wire(socket);
    loop {
        let head = Head::read(&mut wire).ok()?;
        let bytes = head.read_sized_body(&mut wire).ok()?;
        let seen = Seen { connection, head, body: String::from_utf8_lossy(&bytes).into(), bytes };
        let (page, script) = {
            let shared = state.upgrade()?;
            let mut state = shared.lock().unwrap();
            state.seen.push(seen.clone());
            (state.pages.get(seen.path()).cloned(), state.script.clone())
        };
        let (answered, answer) = mpsc::channel();
        let call = Call { backend, seen, socket: wire.get_ref().try_clone().ok()?, answered };
        match page {
            Some(Some((status, body))) => call.reply(status, &body),
            Some(None) => _ = call.is_dropped_by_gateway(),
            None if call.seen.head.start[0] == "GET" => call.reply(404, "{}"),
            None => script(call),
        }
        answer.recv().ok()?;
    }
}

/// Hands the POSTs of some mocks to the test, which answers each when it chooses.
pub struct Gate(Receiver<Call>);

impl Gate {
    pub fn on(mocks: &[Mock]) -> Self {
        let (sender, calls) = mpsc::channel();
        for mock in mocks {
            let sender = sender.clone();
            mock.answer(move |call| drop(sender.send(call)));
        }
        Self(calls)
    }

    #[track_caller]
    pub fn next(&self) -> Call {
        self.0.recv_timeout(PATIENCE).expect("no request reached a backend")
    }

    pub fn is_empty(&self) -> bool {
        self.0.try_recv().is_err()
    }
}
