use tailwise_core::Policy;
use tailwise_scheduler::*;

use crate::fleet::*;

#[test]
fn a_request_that_waits_survives_the_replacement_of_every_backend() {
    for (before, after) in [(Policy::Slo, Policy::Prefix), (Policy::Prefix, Policy::Slo)] {
        let mut fleet = Fleet::alike(before, 1, slots(1));
        let [_, waiting] = [(); 2].map(|()| fleet.send(10));
        let (now, pool) = (fleet.now, fleet.pool);
        fleet.scheduler.reconfigure(now, |scheduler| {
            scheduler.describe(now, BackendId(0), slots(1), Vec::new());
            scheduler.set_rules(pool, rules(after));
            let new = scheduler.add_backend([BackendId(0)].into_iter());
            scheduler.describe(now, new, slots(1), vec![(pool, model())]);
            scheduler.probe_passed(now, new);
        });
        assert_eq!(fleet.backend(waiting), Some(1), "{before} to {after}");
    }
}

#[test]
fn an_idle_retired_backend_gives_up_its_id_and_nothing_else() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(1));
    let request = fleet.request(1000);
    fleet.serve(request);
    fleet.scheduler.set_draining(fleet.now, BackendId(0), true);
    assert_eq!(fleet.scheduler.add_backend([BackendId(0)].into_iter()), BackendId(0));
    let status = fleet.status(0);
    assert_eq!((status.health, status.prefix_blocks, status.draining), (Health::Down, 0, false));
    assert_eq!(fleet.scheduler.learnt_about(BackendId(0)).count(), 0);
}

#[test]
fn a_backend_that_returns_gets_one_more_request_for_each_that_it_serves() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 2, slots(50));
        fleet.scheduler.set_draining(fleet.now, BackendId(1), true);
        (0..10).for_each(|_| _ = fleet.send(10));
        assert_eq!(fleet.status(1).in_flight, 0);
        fleet.scheduler.set_draining(fleet.now, BackendId(1), false);
        for allowance in [1, 2, 4] {
            let sent = [(); 10].map(|()| fleet.send(10));
            assert_eq!(fleet.status(1).in_flight, allowance, "{policy}");
            for ticket in sent {
                fleet.scheduler.first_token(fleet.now, ticket);
                fleet.finish(ticket);
            }
        }
        fleet.pass(61.0);
        assert_eq!(fleet.status(1).warm_up_allowance, None);
    }
}

#[test]
fn the_only_backend_is_not_held_back_while_it_warms_up() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(8));
    let request = fleet.request(10);
    fleet.serve(request);
    fleet.scheduler.probe_failed(fleet.now, BackendId(0));
    fleet.scheduler.probe_passed(fleet.now, BackendId(0));
    assert_eq!(fleet.status(0).warm_up_allowance, Some(1));
    (0..4).for_each(|_| _ = fleet.send(10));
    fleet.pass(0.5);
    assert_eq!(fleet.status(0).in_flight, 4);
}
