//! Just enough HTTP/1.1 for both ends, so that a test decides every byte and every hang-up.

use std::io::{self, BufRead, BufReader, Read};
use std::net::TcpStream;

pub type Wire = BufReader<TcpStream>;

#[derive(Clone, Debug)]
pub struct Head {
    /// The words of the request line or the status line.
    pub start: Vec<String>,
    pub headers: Vec<(String, String)>,
}

pub fn wire(socket: TcpStream) -> Wire {
    // These fail only if the peer has gone, which the first read shows.
    let _ = socket.set_read_timeout(Some(super::PATIENCE));
    let _ = socket.set_nodelay(true);
    BufReader::new(socket)
}

impl Head {
    pub fn read(wire: &mut Wire) -> io::Result<Self> {
        let start = line(wire)?.split(' ').map(str::to_owned).collect();
        let mut headers = Vec::new();
        while let Some((name, value)) = line(wire)?.split_once(':') {
            headers.push((name.to_lowercase(), value.trim().to_owned()));
        }
        Ok(Self { start, headers })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub fn read_sized_body(&self, wire: &mut Wire) -> io::Result<Vec<u8>> {
        bytes(wire, self.header("content-length").map_or(0, |length| length.parse().unwrap()))
    }
}

/// Empty for the last chunk.
pub fn read_chunk(wire: &mut Wire) -> io::Result<String> {
    let size = usize::from_str_radix(&line(wire)?, 16).unwrap();
    let chunk = String::from_utf8(bytes(wire, size)?).unwrap();
    line(wire).map(|_| chunk)
}

/// Waits for the peer to hang up, and drops whatever it sends first.
pub fn is_closed(mut socket: impl Read) -> bool {
    match io::copy(&mut socket, &mut io::sink()) {
        Ok(_) => true,
        Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
    }
}

fn line(wire: &mut Wire) -> io::Result<String> {
    let mut line = String::new();
    match wire.read_line(&mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(line.trim_end().to_owned()),
    }
}

fn bytes(wire: &mut Wire, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    wire.read_exact(&mut bytes)?;
    Ok(bytes)
}
