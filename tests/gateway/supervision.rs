//! No input is known to make a task panic, so these run the gateway in this process, and add one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tailwise_config::{Config, Flags};
use tailwise_gateway::{Gateway, bind};

use crate::support::*;

#[test]
fn a_task_that_panics_is_restarted_and_one_that_keeps_panicking_fails_the_health_check() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    let flags = Flags { data_dir: Some(sandbox.path("data")), ..Flags::default() };
    let config = Config::from_text(&config_for(&mocks, ""), &flags).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _entered = runtime.enter();
    let gateway = runtime.block_on(Gateway::start(config, None)).unwrap();
    let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, running) = (listener.local_addr().unwrap(), gateway.clone());
    runtime.spawn(async move {
        running.run(listener, std::future::pending(), std::future::pending).await
    });
    let call = |request: Request| Client::connect(address).send(&request).finish();
    let spawn = |name, panics: u32| {
        let starts = Arc::new(AtomicU32::new(0));
        let counted = starts.clone();
        gateway.spawn(name, move |_| {
            let start = counted.fetch_add(1, Relaxed);
            async move {
                assert!(start >= panics, "a bug");
                std::future::pending().await
            }
        });
        starts
    };

    let starts = spawn("stumbles", 2);
    wait_until("it has been restarted", || starts.load(Relaxed) == 3);
    assert_eq!(call(Request::get("/health")).status, 200);

    spawn("broken", u32::MAX);
    wait_until("the check fails", || call(Request::get("/health")).status != 200);
    let health = call(Request::get("/health"));
    health.assert_error(500, "internal_error");
    assert_has(&health.body, "(broken)");
    call(chat("Hi")).served_by();
}
