//! A contender as its clients see it: one router, or replicas with a Redis and a balancer.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::contender::Contender;
use crate::process::reserve_port;
use crate::router::Router;
use crate::tuning::Setting;

const REDIS_STARTUP_LIMIT: Duration = Duration::from_secs(30);

pub struct Entrant {
    pub address: SocketAddr,
    routers: Vec<Router>,
    _redis: Option<Child>,
    _balancer: JoinSet<std::io::Result<()>>,
}

impl Entrant {
    pub async fn start(
        contender: Contender,
        binary: &Path,
        mut setting: Setting<'_>,
    ) -> anyhow::Result<Self> {
        let mut balancer = JoinSet::new();
        let Some(replicas) = contender.replicas else {
            let router = Router::start(contender, binary, &setting).await?;
            return Ok(Self {
                address: router.address,
                routers: vec![router],
                _redis: None,
                _balancer: balancer,
            });
        };
        let port = reserve_port()?;
        let redis = start_redis(*setting.redis.insert(port.local_addr()?)).await?;
        let mut routers = Vec::new();
        for _ in 0..replicas {
            routers.push(Router::start(contender, binary, &setting).await?);
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        balancer.spawn(balance(listener, routers.iter().map(|it| it.address).collect()));
        Ok(Self { address, routers, _redis: Some(redis), _balancer: balancer })
    }

    pub fn check_alive(&mut self) -> anyhow::Result<()> {
        self.routers.iter_mut().try_for_each(|router| router.process.check_alive())
    }
}

async fn start_redis(address: SocketAddr) -> anyhow::Result<Child> {
    let redis = Command::new("redis-server")
        .args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""])
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .context("cannot run redis-server, which replicas need")?;
    let listening = async {
        while TcpStream::connect(address).await.is_err() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(REDIS_STARTUP_LIMIT, listening).await.context("redis-server did not start")?;
    Ok(redis)
}

/// Each request has a connection of its own, so turns by connection are turns by request.
async fn balance(listener: TcpListener, replicas: Vec<SocketAddr>) -> std::io::Result<()> {
    for replica in replicas.into_iter().cycle() {
        let (mut client, _) = listener.accept().await?;
        tokio::spawn(async move {
            let mut server = TcpStream::connect(replica).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            copy_bidirectional(&mut client, &mut server).await
        });
    }
    Ok(())
}
