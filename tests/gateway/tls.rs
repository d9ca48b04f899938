#![expect(deprecated, reason = "ring builds with a C compiler alone")]

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::support::*;

struct Ca(CertifiedIssuer<'static, KeyPair>);

impl Ca {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "ca");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate for 127.0.0.1 and its key, in PEM.
    fn issue(&self) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    fn issue_into(&self, sandbox: &Sandbox, name: &str) {
        let (certificate, key) = self.issue();
        sandbox.write(&format!("{name}.pem"), &certificate);
        sandbox.write(&format!("{name}.key"), &key);
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        Arc::new(roots)
    }

    /// `None` if the server's certificate is not this CA's.
    async fn call(
        &self,
        address: SocketAddr,
        protocol: &str,
        path: &str,
        body: &str,
    ) -> Option<http::Response<Incoming>> {
        let mut config =
            ClientConfig::builder().with_root_certificates(self.roots()).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let socket = TcpStream::connect(address).await.unwrap();
        let secured =
            TlsConnector::from(Arc::new(config)).connect(address.ip().into(), socket).await.ok()?;
        assert_eq!(secured.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        let request = http::Request::builder().method(if body.is_empty() { "GET" } else { "POST" });
        let request = request
            .uri(format!("https://{address}{path}"))
            .body(Full::<Bytes>::from(body.to_owned()))
            .unwrap();
        if protocol == "h2" {
            let (mut sender, task) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(secured)).await.unwrap();
            tokio::spawn(task);
            sender.send_request(request).await.ok()
        } else {
            let (mut sender, task) = http1::handshake(TokioIo::new(secured)).await.unwrap();
            tokio::spawn(task);
            sender.send_request(request).await.ok()
        }
    }

    /// Terminates TLS in front of `plain`, for clients with a certificate from `clients`.
    async fn front(&self, plain: SocketAddr, clients: &Self) -> SocketAddr {
        let (certificate, key) = self.issue();
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let verifier = WebPkiClientVerifier::builder(clients.roots()).build().unwrap();
        let config = ServerConfig::builder().with_client_cert_verifier(verifier);
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(chain, key).unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let handshake = acceptor.accept(socket);
                tokio::spawn(async move {
                    let (mut outer, mut inner) =
                        (handshake.await?, TcpStream::connect(plain).await?);
                    tokio::io::copy_bidirectional(&mut outer, &mut inner).await
                });
            }
        });
        address
    }
}

#[test]
fn the_listeners_speak_tls_and_take_a_new_certificate_without_breaking_a_stream() {
    let (mocks, sandbox, runtime) = (Mock::fleet(["a"]), Sandbox::new(), Runtime::new().unwrap());
    let (old, new) = (Ca::new(), Ca::new());
    old.issue_into(&sandbox, "server");
    let config = "tls = { cert = 'server.pem', key = 'server.key' }\n\
                  admin.tls = { cert = 'server.pem', key = 'server.key' }\nlimits.client_timeout = '3s'";
    let gateway = Setup { sandbox, ..Setup::new(&mocks, config) }.start_without_waiting();
    let get = |ca: &Ca, address, path| {
        runtime.block_on(ca.call(address, "http/1.1", path, "")).map(|it| it.status().as_u16())
    };
    let mut silent = Client::connect(gateway.api);
    wait_until("it is ready", || get(&old, gateway.api, "/ready") == Some(200));
    assert_eq!(get(&old, gateway.admin, "/metrics"), Some(200));
    assert!(gateway.open(&Request::get("/health")).try_finish().is_err());

    let (send_rest, rest) = std::sync::mpsc::channel();
    mocks[0].answer(move |mut call| drop((call.begin(&token("one")), send_rest.send(call))));
    let running = runtime.block_on(old.call(gateway.api, "h2", CHAT, &stream("Hi").body)).unwrap();
    gateway.sandbox.write("server.pem", &new.issue().0);
    assert_has(
        &gateway.process.wait_for("cannot reload"),
        "the key is not the first certificate's",
    );
    assert_eq!(get(&old, gateway.api, "/health"), Some(200));
    new.issue_into(&gateway.sandbox, "server");
    wait_until("the new certificate is served", || get(&new, gateway.api, "/health").is_some());
    assert_eq!(
        (get(&old, gateway.api, "/health"), get(&new, gateway.admin, "/metrics")),
        (None, Some(200))
    );

    rest.recv().unwrap().finish();
    let body = runtime.block_on(running.into_body().collect()).unwrap().to_bytes();
    assert_eq!(body, token("one") + FINISH + DONE);
    assert!(silent.is_dropped_by_server());
}

#[test]
fn a_backend_behind_a_private_ca_that_wants_a_client_certificate_needs_both() {
    let (mock, sandbox, runtime) =
        (Mock::new("a", Face::Generic), Sandbox::new(), Runtime::new().unwrap());
    let (servers, clients) = (Ca::new(), Ca::new());
    let address = runtime.block_on(servers.front(mock.address, &clients));
    sandbox.write("ca.pem", &format!("\u{feff}{}", servers.0.pem().replace('\n', "\r\n")));
    sandbox.write("other.pem", &clients.0.pem());
    clients.issue_into(&sandbox, "client");
    let config = |tls| format!("[backends.a]\nurl = 'https://{address}'\ntls = {{ {tls} }}");
    for (tls, cause) in [
        ("ca = 'other.pem', cert = 'client.pem', key = 'client.key'", "invalid peer certificate"),
        ("ca = 'ca.pem'", "CertificateRequired"),
        (
            "ca = 'ca.pem', cert = 'client.pem'",
            "line 3: backends.a.tls: a client certificate needs both",
        ),
        ("ca = 'client.key'", "holds no whole certificate"),
        ("cert = 'client.pem', key = 'client.pem'", "holds no private key"),
        ("ca = 'absent.pem'", "cannot read"),
    ] {
        sandbox.write("tailwise.toml", &config(tls));
        assert_has(&sandbox.run("check --config tailwise.toml", 1), cause);
    }
    let config = config("ca = 'ca.pem', cert = 'client.pem', key = 'client.key'");
    let gateway = Setup { sandbox, ..Setup::new(&[], &config) }.start();
    assert_eq!(gateway.call(&stream("Hi")).served_by(), "a");
}
