//! Jobs made of snapshots, for the cases that a real one shows only by luck.

use rucx_ucs::identity::Rank;
use rucx_ucs::tree::snapshot::{
    Awaited, Bits, Cache, Communicator, Endpoint, Entry, JobId, Mpi, Queue, Rejection, Snapshot, State,
    Thread, Traffic, Worker,
};

use super::*;
use crate::snapshot::{Gap, Record, Silence};

const WORLD: u64 = 0;
const WORLD_COLLECTIVE: u64 = 1;
const SPLIT: u64 = 0x30;
const BARRIER: u64 = 1;
const BCAST: u64 = 2;
const REDUCE: u64 = 11;
const ALLREDUCE: u64 = 14;

fn rank(rank: u32) -> Identity {
    Identity { host: "node".into(), pid: Pid(100 + rank), rank: Some(Rank(rank)) }
}

/// Two samples, a second apart, of an MPICH rank.
struct Samples([Snapshot; 2]);

impl Samples {
    fn new(number: u32, cpu: f64, calls: u64) -> Samples {
        let mut samples = Samples([0.0, 1.0].map(|time| {
            let mut snapshot = Snapshot::new(rank(number), Seconds(time));
            (snapshot.mpi, snapshot.workers) = (Some(Mpi::Mpich), vec![Worker::default()]);
            snapshot
        }));
        (samples.0[1].cpu_time, samples.0[1].workers[0].progress_calls) = (Seconds(cpu), calls);
        samples
    }

    fn with(mut self, change: impl Fn(&mut Worker)) -> Samples {
        self.0.iter_mut().for_each(|snapshot| change(&mut snapshot.workers[0]));
        self
    }

    fn then(mut self, change: impl Fn(&mut Snapshot)) -> Samples {
        change(&mut self.0[1]);
        self
    }

    fn receiving(self, context: u64, source: u32, tag: u64) -> Samples {
        self.with(|worker| {
            push(&mut worker.posted, "receive", (context, source, tag), None).mask = Some(Bits(!0))
        })
    }

    fn receiving_from_anyone(self) -> Samples {
        self.with(|worker| {
            push(&mut worker.posted, "receive", (WORLD, 0, 1), None).mask = Some(Bits(!(0xffff << 32)))
        })
    }

    fn sending(self, to: u32) -> Samples {
        self.with(|worker| _ = push(&mut worker.pending, "send", (WORLD, 0, 1), Some(to)))
    }

    fn holding(self, context: u64, source: u32, tag: u64, from: u32) -> Samples {
        self.with(|worker| _ = push(&mut worker.unexpected, "message", (context, source, tag), Some(from)))
    }

    fn connected(self, to: u32, change: impl Fn(&mut Endpoint)) -> Samples {
        self.with(|worker| {
            let mut endpoint = Endpoint::default();
            endpoint.peer = Some(rank(to));
            change(&mut endpoint);
            worker.endpoints.push(endpoint);
        })
    }
}

fn push<'a>(
    queue: &'a mut Queue,
    operation: &str,
    envelope: (u64, u32, u64),
    peer: Option<u32>,
) -> &'a mut Entry {
    let (mut entry, (context, source, tag)) = (Entry::default(), envelope);
    entry.operation = operation.into();
    entry.tag = Some(Bits(context << 48 | u64::from(source) << 32 | tag));
    entry.peer = peer.map(rank);
    queue.count += 1;
    queue.oldest.push(entry);
    queue.oldest.last_mut().unwrap()
}

fn waiting(number: u32) -> Samples {
    Samples::new(number, 1.0, 1_000_000)
}

fn computing(number: u32) -> Samples {
    Samples::new(number, 1.0, 0)
}

fn idle(number: u32, seconds: f64) -> Samples {
    Samples::new(number, 0.0, 0).with(|worker| worker.since_progress = Seconds(seconds))
}

fn finalizing(number: u32) -> Samples {
    idle(number, 1.0).with(|worker| worker.finishing = true)
}

fn records(job: impl IntoIterator<Item = Samples>) -> Vec<Record> {
    job.into_iter()
        .flat_map(|samples| samples.0)
        .map(|snapshot| Record::Answered(Box::new(snapshot)))
        .collect()
}

fn report(job: impl IntoIterator<Item = Samples>) -> Report {
    judge(records(job))
}

fn judge(records: Vec<Record>) -> Report {
    diagnose(&Evidence { records, gaps: Vec::new() }, Frames::Own)
}

fn blamed(remarks: &[Remark]) -> Vec<(Kind, Vec<u32>)> {
    let ranks = |remark: &Remark| remark.processes.iter().map(|process| process.rank.unwrap().0).collect();
    remarks.iter().map(|remark| (remark.kind, ranks(remark))).collect()
}

fn findings(job: impl IntoIterator<Item = Samples>) -> Vec<(Kind, Vec<u32>)> {
    blamed(&report(job).findings)
}

#[test]
fn a_sleeper_is_watched_for_longer_if_a_rank_waits_for_anyone() {
    let is_watched = |third: Samples| {
        let job = [waiting(0).receiving_from_anyone(), idle(1, 20.0), third];
        let evidence = Evidence { records: records(job), gaps: Vec::new() };
        Job::group(&evidence).iter().any(|job| stuck::has_awaited_sleeper(&Waits::of(job)))
    };
    assert_eq!([finalizing(2), computing(2)].map(is_watched), [true, false]);
}

#[test]
fn a_cycle_is_found_whatever_the_other_ranks_do() {
    let job = [
        waiting(0).receiving(WORLD_COLLECTIVE, 1, 1),
        waiting(1).sending(2),
        waiting(2).sending(1),
        computing(3),
    ];
    assert_eq!(findings(job), [(Kind::Deadlock, vec![1, 2])]);
    let skipped_barrier = [waiting(0).receiving(WORLD_COLLECTIVE, 1, 1), waiting(1).receiving(WORLD, 0, 5)];
    assert_eq!(findings(skipped_barrier), [(Kind::SkippedCollective, vec![1])]);
    assert_eq!(findings([waiting(0).receiving(WORLD, 0, 1)]), [(Kind::Deadlock, vec![0])]);
    assert_eq!(
        findings([0, 1].map(|number| waiting(number).receiving_from_anyone())),
        [(Kind::Deadlock, vec![0, 1])]
    );
}

#[test]
fn being_stuck_needs_two_samples_and_no_movement() {
    let cycle = || [waiting(0).sending(1), waiting(1).sending(0)];
    let once = judge(records(cycle()).into_iter().step_by(2).collect());
    assert_eq!((blamed(&once.findings), blamed(&once.notes)), (vec![], vec![(Kind::NotSampled, vec![0, 1])]));
    assert_eq!(findings(cycle().map(|samples| samples.then(|now| now.workers[0].activity = 1))), []);
}

#[test]
fn receives_posted_ahead_are_not_a_cycle() {
    let ahead = |samples: Samples, other| samples.receiving(WORLD, other, 1).holding(WORLD, other, 2, other);
    let behind_a_computation =
        [computing(0), ahead(waiting(1), 2).receiving(WORLD_COLLECTIVE, 0, 1), ahead(waiting(2), 1)];
    assert_eq!(findings(behind_a_computation), []);
    let testing_now_and_then = [0, 1].map(|number| ahead(Samples::new(number, 1.0, 1000), 1 - number));
    assert_eq!(findings(testing_now_and_then), []);
}

#[test]
fn a_guess_names_a_rank_but_never_makes_a_deadlock() {
    let pair = || [waiting(0).receiving(SPLIT, 1, 1), waiting(1).receiving(SPLIT, 0, 1)];
    assert_eq!(findings(pair().into_iter().chain([computing(2)])), []);
    assert_eq!(findings(pair().map(|samples| samples.connected(2, |_| ()))), []);
    let text = report(pair()).to_string();
    assert!(text.contains("from rank 1, at a guess (tag 1, communicator 0x18, source 1 in it)"), "{text}");
}

#[test]
fn a_near_miss_names_the_sender_by_its_endpoint() {
    let wrong_tag =
        report([finalizing(0), waiting(1).receiving(SPLIT, 0, 7).holding(SPLIT, 0, 8, 2), finalizing(2)]);
    assert_eq!(blamed(&wrong_tag.findings), [(Kind::WrongTag, vec![1, 2])]);
    assert!(wrong_tag.to_string().contains("from rank 2 (tag 7"), "{wrong_tag}");
    let with = |context, source, tag| {
        [waiting(0).receiving(WORLD, 1, 7).holding(context, source, tag, 2), waiting(1), waiting(2)]
    };
    assert_eq!(findings(with(WORLD, 2, 7)), [(Kind::WrongSource, vec![0, 2])]);
    assert_eq!(
        [findings(with(WORLD, 2, 8)), findings(with(SPLIT, 1, 8)), findings(with(WORLD_COLLECTIVE, 1, 8))],
        [[], [], []]
    );
}

#[test]
fn a_sender_that_pauses_may_yet_send_the_right_tag() {
    let job = |sender| [waiting(0).receiving(WORLD, 1, 7).holding(WORLD, 1, 8, 1), sender];
    let brief = report(job(idle(1, 2.0)));
    assert_eq!((blamed(&brief.findings), blamed(&brief.notes)), (vec![], vec![(Kind::Pausing, vec![1])]));
    assert_eq!(findings(job(idle(1, 60.0))), [(Kind::WrongTag, vec![0, 1]), (Kind::NotProgressing, vec![1])]);
    assert_eq!(
        findings([waiting(0).receiving(WORLD, 1, 7), finalizing(1)]),
        [(Kind::NotProgressing, vec![1])]
    );
}

#[test]
fn a_message_meant_for_later_neither_hides_the_cause_nor_takes_the_blame() {
    let gathering = || waiting(0).receiving(WORLD, 1, 9).holding(WORLD, 2, 9, 2);
    let cycle = [gathering(), waiting(1).receiving(WORLD, 0, 9), waiting(2)];
    assert_eq!(findings(cycle), [(Kind::Deadlock, vec![0, 1])]);
    assert_eq!(findings([gathering(), idle(1, 60.0), waiting(2)]), [(Kind::NotProgressing, vec![1])]);
}

#[test]
fn ranks_that_were_not_seen_may_yet_send() {
    assert_eq!(findings([0, 1].map(|number| waiting(number).receiving(WORLD, 2, 1))), []);
    let of_three = |number| waiting(number).receiving_from_anyone().then(|now| now.ranks = Some(3));
    assert_eq!(findings([0, 1].map(of_three)), []);
}

#[test]
fn older_snapshots_do_not_hide_a_job_that_has_stuck_since() {
    let earlier = [0, 1].map(|number| {
        let mut samples = computing(number).with(|worker| worker.activity = 5);
        samples.0.iter_mut().for_each(|snapshot| snapshot.time.0 -= 60.0);
        samples
    });
    let stuck = [waiting(0).sending(1), waiting(1).sending(0)];
    assert_eq!(findings(earlier.into_iter().chain(stuck)), [(Kind::Deadlock, vec![0, 1])]);
}

#[test]
fn other_programs_tags_are_raw() {
    let job = [waiting(0).receiving(0, 0, 7).holding(0, 0, 8, 1), waiting(1)];
    let text = report(job.map(|samples| samples.then(|now| now.mpi = None))).to_string();
    assert!(text.contains("(raw tag 0x0000000000000008)"), "{text}");
}

#[test]
fn an_awaited_rank_is_blamed_only_if_it_cannot_be_working() {
    let awaiting = |other| [waiting(0).receiving(WORLD, 1, 1), other];
    assert_eq!(findings(awaiting(idle(1, 60.0))), [(Kind::NotProgressing, vec![1])]);
    assert_eq!(blamed(&report(awaiting(idle(1, 2.0))).notes), [(Kind::Pausing, vec![1])]);
    assert_eq!(findings(awaiting(idle(1, 2.0))), []);
    assert_eq!(findings(awaiting(computing(1).with(|worker| worker.since_progress = Seconds(600.0)))), []);

    for (silence, kind) in [
        (Silence::Stopped, Kind::Stopped),
        (Silence::NoAnswer, Kind::Unresponsive),
        (Silence::Ended, Kind::DeadPeer),
    ] {
        let mut job = records([waiting(0).receiving(WORLD, 1, 1)]);
        job.extend([0.0, 1.0].map(|time| Record::silent(rank(1), JobId(0), Seconds(time), silence.clone())));
        assert_eq!(blamed(&judge(job).findings), [(kind, vec![1])]);
    }
}

#[test]
fn a_peer_that_left_is_a_finding_only_if_it_failed_or_is_missed() {
    let left = |samples: Samples, state| [samples.connected(1, |endpoint| endpoint.state = state)];
    assert_eq!(findings(left(computing(0), State::Closed)), []);
    assert_eq!(findings(left(computing(0), State::Failed)), [(Kind::DeadPeer, vec![1])]);
    assert_eq!(findings(left(waiting(0).receiving(WORLD, 1, 1), State::Closed)), [(Kind::DeadPeer, vec![1])]);
}

#[test]
fn jobs_with_equal_ranks_are_kept_apart() {
    let other = [computing(0), waiting(1).receiving(WORLD, 0, 1)].map(|mut samples| {
        samples.0.iter_mut().for_each(|snapshot| {
            (snapshot.job, snapshot.process.pid.0) = (JobId(9), snapshot.process.pid.0 + 50)
        });
        samples
    });
    let both = records(
        [0, 1].map(|number| waiting(number).receiving(WORLD, 1 - number, 1)).into_iter().chain(other),
    );
    assert_eq!(judge(both.clone()).findings[0].processes, [rank(0), rank(1)]);
    let (chosen, mut evidence) = (both[4].process().clone(), Evidence { records: both, gaps: Vec::new() });
    keep_jobs(&[chosen], &mut evidence);
    let healthy = judge(evidence.records);
    assert!(healthy.findings.is_empty() && healthy.processes == 2);
}

#[test]
fn queues_and_caches_are_judged_by_their_change() {
    let queue = |before, now| {
        [computing(0)
            .with(|worker| worker.unexpected.count = before)
            .then(|snapshot| snapshot.workers[0].unexpected.count = now)]
    };
    assert_eq!(findings(queue(4000, 5000)), [(Kind::GrowingQueue, vec![0])]);
    assert_eq!([findings(queue(5000, 5000)), findings(queue(0, 200))], [[], []]);

    let cache = |hits, misses, evictions| {
        let mut samples = computing(0);
        samples.0.iter_mut().for_each(|snapshot| snapshot.caches.push(Cache::default()));
        [samples.then(|now| {
            (now.caches[0].hits, now.caches[0].misses, now.caches[0].evictions) = (hits, misses, evictions)
        })]
    };
    assert_eq!(findings(cache(10, 900, 900)), [(Kind::ThrashingCache, vec![0])]);
    assert_eq!([findings(cache(10, 900, 0)), findings(cache(90_000, 900, 900))], [[], []]);
}

#[test]
fn tcp_on_one_host_is_a_finding_and_the_environment_gives_notes() {
    let over = |lane: &'static str, rejected: &'static str| {
        computing(0).connected(1, move |endpoint| {
            endpoint.lanes.push(lane.into());
            endpoint.rejected.push(Rejection { transport: rejected.into(), reason: "no\n\u{1b}[2J".into() });
        })
    };
    let tcp = report([over("tcp/lo", "shm"), computing(1)]);
    assert_eq!(blamed(&tcp.findings), [(Kind::LocalTcp, vec![0, 1])]);
    assert!(tcp.to_string().contains("shm was rejected: no\\n\\u{1b}[2J\n"), "{tcp}");

    let cramped = [over("shm/memory", "cma"), computing(1)];
    let cramped = report(
        cramped.map(|samples| samples.then(|now| (now.cpus, now.memlock_limit) = (vec![0], Some(65536)))),
    );
    let kinds: Vec<_> = cramped
        .findings
        .iter()
        .chain(&cramped.notes)
        .map(|remark| (remark.kind, remark.is_finding()))
        .collect();
    assert_eq!(kinds, [Kind::CmaRefused, Kind::LowMemlock, Kind::Oversubscribed].map(|kind| (kind, false)));
}

#[test]
fn a_thread_that_computes_beside_one_that_spins_is_not_waiting() {
    let condition = |cpu| {
        let records = records([Samples::new(0, cpu, 10_000_000)]);
        job::Condition::between(&records[0], &records[1])
    };
    assert_eq!([1.0, 2.0].map(condition), [job::Condition::Waiting, job::Condition::Computing]);
}

fn in_call(mut samples: Samples, call: &str) -> Samples {
    let threads = vec![Thread { frames: Vec::new(), mpi_call: Some(call.into()) }];
    samples.0[1].inspection.get_or_insert_default().threads = threads;
    samples
}

fn for_long(samples: Samples, seconds: f64) -> Samples {
    samples.with(|worker| worker.posted.oldest.iter_mut().for_each(|entry| entry.age = Seconds(seconds)))
}

#[test]
fn a_barrier_that_waits_for_a_hang_elsewhere_is_not_blamed() {
    let job = [
        waiting(0).receiving(WORLD_COLLECTIVE, 2, BARRIER),
        waiting(1).receiving(WORLD_COLLECTIVE, 0, BARRIER),
        waiting(2).receiving(SPLIT | 1, 3, ALLREDUCE),
        waiting(3).receiving(SPLIT | 1, 2, BARRIER),
    ];
    let report = report(job);
    assert!(
        matches!(&blamed(&report.findings)[..], [(Kind::MismatchedCollective, ranks)] if ranks[0] >= 2),
        "{report}"
    );
}

#[test]
fn a_rank_with_nothing_posted_is_blamed_only_if_it_cannot_be_polling() {
    let job = |seconds, other| [for_long(waiting(0).receiving(WORLD_COLLECTIVE, 1, BARRIER), seconds), other];
    let skipped = [(Kind::SkippedCollective, vec![1])];
    assert_eq!(
        [findings(job(2.0, waiting(1))), findings(job(60.0, in_call(waiting(1), "MPI_Iprobe")))],
        [[], []]
    );
    for (seconds, other) in
        [(60.0, waiting(1)), (2.0, in_call(waiting(1), "MPI_Finalize")), (2.0, finalizing(1))]
    {
        assert_eq!(findings(job(seconds, other)), skipped);
    }
}

/// MPICH runs a part of the collective among the ranks of each host, where rank 1 stands for the job's rank 2.
#[test]
fn a_wrong_guess_does_not_hide_the_rank_that_has_left() {
    let (on_host, leaders) = (0b011, 0b101);
    let job = [
        waiting(0).receiving(on_host, 1, ALLREDUCE),
        waiting(1).receiving(leaders, 0, ALLREDUCE),
        finalizing(2),
    ];
    assert_eq!(findings(job), [(Kind::SkippedCollective, vec![2])]);
}

#[test]
fn a_lock_is_no_finding_while_its_holder_may_be_running() {
    let barrier = || for_long(waiting(1).receiving(WORLD_COLLECTIVE, 0, BARRIER), 5.0);
    let job = |third| [in_call(waiting(0), "MPI_Win_lock"), barrier(), third];
    assert_eq!(findings(job(computing(2))), []);
    assert_eq!(findings(job(in_call(waiting(2), "MPI_Win_lock"))), [(Kind::WindowLock, vec![1])]);
}

#[test]
fn a_long_computation_is_a_note_and_in_the_end_a_finding() {
    let after = |seconds| {
        let busy = computing(1).with(|worker| worker.since_progress = Seconds(seconds));
        let report = report([for_long(waiting(0).receiving(WORLD, 1, 1), seconds), busy]);
        (report.to_string().contains("No findings"), blamed(&report.findings), blamed(&report.notes))
    };
    assert_eq!(after(1.0), (true, vec![], vec![]));
    assert_eq!(after(13.0), (false, vec![], vec![(Kind::Busy, vec![1])]));
    assert_eq!(after(900.0), (false, vec![(Kind::NotProgressing, vec![1])], vec![]));
}

#[test]
fn a_straggler_hardly_waits_and_is_waited_for() {
    let waits = |number, share: f64, awaited| {
        waiting(number).then(|now| {
            let cause = Awaited::Sender { communicator: Communicator::WORLD, source: Rank(awaited) };
            let account = &mut now.workers[0].waiting;
            (account.over, account.total, account.recent_share) =
                (Seconds(100.0), Seconds(100.0 * share), share);
            // Over its whole life it has waited for somebody else.
            let earlier = Awaited::Sender { communicator: Communicator::WORLD, source: Rank(0) };
            account.causes = vec![(earlier, account.total)];
            (account.recent_causes, now.workers[0].activity) = (vec![(cause, share)], 1);
        })
    };
    let slow = report([waits(0, 0.9, 2), waits(1, 0.9, 0), waits(2, 0.0, 0)]);
    assert_eq!(blamed(&slow.notes), [(Kind::Straggler, vec![2])]);
    assert!(slow.to_string().contains("costs the job 60% of"), "{slow}");
    let taking_turns = [waits(0, 0.7, 1), waits(1, 0.3, 0)];
    let beside_a_loner = [waits(0, 0.5, 1), waits(1, 0.5, 0), waits(2, 0.0, 0)];
    assert_eq!([blamed(&report(taking_turns).notes), blamed(&report(beside_a_loner).notes)], [[], []]);
}

#[test]
fn ranks_that_probe_for_what_nobody_sends_are_in_a_deadlock() {
    let probing = |number| in_call(waiting(number), "MPI_Mprobe");
    for other in [probing(1), finalizing(1)] {
        assert_eq!(findings([probing(0), other]), [(Kind::Deadlock, vec![0, 1])]);
    }
    for other in [computing(1), in_call(waiting(1), "MPI_Iprobe")] {
        assert_eq!(findings([probing(0), other]), []);
    }
}

#[test]
fn a_long_wait_that_only_a_stack_could_explain_is_not_cleared() {
    let after = |seconds| {
        let pair = [0, 1].map(|number| for_long(waiting(number).receiving(SPLIT, 1 - number, 1), seconds));
        let report = report(pair.into_iter().chain([computing(2)]));
        (report.complete, blamed(&report.notes))
    };
    assert_eq!([after(2.0), after(13.0)], [(true, vec![]), (false, vec![(Kind::Unexplained, vec![0, 1])])]);
}

#[test]
fn ranks_that_only_test_for_a_message_are_stuck_only_after_long() {
    let after = |call, seconds| {
        findings(
            [0, 1].map(|number| in_call(for_long(waiting(number).receiving_from_anyone(), seconds), call)),
        )
    };
    let deadlock = vec![(Kind::Deadlock, vec![0, 1])];
    assert_eq!(after("MPI_Testany", 0.8), []);
    assert_eq!([after("MPI_Testany", 13.0), after("MPI_Recv", 0.8)], [deadlock.clone(), deadlock]);
}

#[test]
fn a_rank_with_unseen_traffic_may_be_waiting_for_that() {
    let gaps =
        [0, 1].map(|number| Gap::Bypassed { process: rank(number), cause: "its own way".into() }).into();
    let records = records([0, 1].map(|number| waiting(number).receiving(WORLD, 1 - number, 1)));
    let report = diagnose(&Evidence { records, gaps }, Frames::Own);
    assert_eq!((blamed(&report.findings), report.complete), (vec![], false));
}

#[test]
fn receives_posted_ahead_do_not_take_the_blame_for_a_collective() {
    let ahead = |number: u32, awaited| {
        let rank = waiting(number).receiving(WORLD, 1 - number, 1).holding(WORLD, 1 - number, 2, 1 - number);
        rank.receiving(WORLD_COLLECTIVE, awaited, ALLREDUCE)
    };
    let job = [ahead(0, 2), ahead(1, 0), waiting(2).receiving(WORLD, 0, 4)];
    assert_eq!(findings(job), [(Kind::SkippedCollective, vec![2])]);
}

#[test]
fn the_two_halves_of_one_collective_are_no_mismatch() {
    let in_bcast = |number| waiting(number).receiving(WORLD_COLLECTIVE, 0, BCAST);
    let root = waiting(0).receiving(WORLD_COLLECTIVE, 3, REDUCE);
    let job = [root, in_bcast(1), in_bcast(2), waiting(3).receiving(WORLD, 1, 4)];
    assert_eq!(findings(job), [(Kind::SkippedCollective, vec![3])]);
}

#[test]
fn a_flush_under_open_mpi_wants_a_lock_only_if_rucx_carries_it() {
    let job = |flusher| {
        let others = waiting(1).with(|worker| worker.waiting.current = Seconds(5.0));
        [in_call(flusher, "MPI_Win_flush"), others].map(|rank| rank.then(|now| now.mpi = Some(Mpi::OpenMpi)))
    };
    assert_eq!(findings(job(waiting(0))), []);
    assert_eq!(findings(job(waiting(0).sending(1))), [(Kind::WindowLock, vec![1])]);
}

#[test]
fn a_wait_is_no_longer_than_the_quiet_and_names_a_rank_that_was_not_seen() {
    let rank = for_long(waiting(0).receiving(WORLD, 5, 1), 3600.0);
    let text = report([rank.with(|worker| worker.waiting.current = Seconds(20.0))]).to_string();
    assert!(text.contains("rank 0 has been in a receive for 20 s, waiting for rank 5"), "{text}");
}

#[test]
fn on_another_communicator_a_straggler_must_have_sent_to_those_that_wait() {
    let notes = |sent| {
        let account = |rank: Samples, share: f64| {
            rank.then(move |now| {
                let cause = Awaited::Sender { communicator: Communicator(7), source: Rank(0) };
                let account = &mut now.workers[0].waiting;
                (account.over, account.total, account.recent_share) =
                    (Seconds(100.0), Seconds(100.0 * share), share);
                account.recent_causes = vec![(cause, share)];
            })
        };
        let third = computing(2).connected(0, |endpoint| {
            endpoint.sent.insert("eager".into(), Traffic { messages: sent, bytes: sent });
        });
        blamed(&report([account(waiting(0), 0.9), account(waiting(1), 0.9), account(third, 0.0)]).notes)
    };
    assert_eq!([notes(0), notes(9)], [vec![], vec![(Kind::Straggler, vec![2])]]);
}

#[test]
fn a_link_is_compared_only_with_those_that_carry_like_messages() {
    let notes = |messages_back| {
        let receives = |number: u32, messages| {
            computing(number).connected(1 - number, |it| it.received = Traffic { messages, bytes: 1 << 30 })
        };
        let waits = receives(0, 100).with(|worker| {
            worker.waiting.total = Seconds(2.0);
            worker.waiting.causes = vec![(Awaited::Transfer(rank(1)), Seconds(2.0))];
        });
        blamed(&report([waits, receives(1, messages_back)]).notes)
    };
    assert_eq!([notes(1 << 20), notes(100)], [vec![], vec![(Kind::SlowLink, vec![0, 1])]]);
}

#[test]
fn the_root_of_a_large_gather_has_no_growing_queue() {
    let root = computing(0).then(|now| (now.ranks, now.workers[0].unexpected.count) = (Some(10_000), 9_999));
    assert_eq!(findings([root]), []);
}

#[test]
fn other_versions_and_devices_are_listed() {
    let with = |number, version: &'static str, device: &'static str| {
        computing(number)
            .then(|now| (now.version, now.workers[0].devices) = (version.into(), vec![device.into()]))
    };
    let report = report([
        with(0, "1", "verbs/a"),
        with(1, "2", "verbs/a"),
        with(2, "1", "tcp/b"),
        with(3, "1", "verbs/a"),
    ]);
    assert_eq!(blamed(&report.notes), [(Kind::Differing, vec![1, 2])]);
    assert!(report.to_string().contains(r#"version is "1" on ranks 0, 2 and 3; "2" on rank 1"#), "{report}");
}

#[test]
fn ranks_that_left_no_trace_are_missed() {
    let report = report([computing(0).then(|now| now.ranks = Some(64))]);
    let text = report.to_string();
    assert!(!report.complete && text.contains("ranks 1-63") && !text.contains("No findings"), "{text}");
}

#[test]
fn the_answer_for_ten_thousand_ranks_fits_a_screen() {
    const RANKS: u32 = 10_000;
    let skipped = |number| match number {
        1 => in_call(waiting(1).receiving(WORLD, 0, 3), "MPI_Recv"),
        _ => waiting(number).receiving(WORLD_COLLECTIVE, (number / 2).max(1), ALLREDUCE),
    };
    let ring = |number| waiting(number).sending((number + 1) % RANKS);
    let pairs = |number| waiting(number).sending(number ^ 1);
    for (job, phrase) in [
        (
            skipped as fn(u32) -> Samples,
            "ranks 0 and 2-9999 are in MPI_Allreduce on MPI_COMM_WORLD; rank 1 is not",
        ),
        (ring, "ranks 0-9999 have waited 0.0 s to send 0 B to ranks 0-9999"),
        (pairs, "And 4998 more of this kind, about ranks 4-9999"),
    ] {
        let text = report((0..RANKS).map(job)).to_string();
        assert!(text.contains(phrase) && text.lines().count() <= 24, "{text}");
    }
}

/// Whether all that `old` says is in `new` too.
fn is_within(old: &serde_json::Value, new: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Number, Object};
    match (old, new) {
        (Object(old), Object(new)) => {
            old.iter().all(|(name, old)| new.get(name).is_some_and(|new| is_within(old, new)))
        }
        (Array(old), Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        // Reading a number may change its last bit.
        (Number(old), Number(new)) => {
            old.as_f64().zip(new.as_f64()).is_some_and(|(old, new)| (old - new).abs() < 1e-6)
        }
        _ => old == new,
    }
}

/// The file is from before snapshots had stacks or an account of waiting. It must never be written anew.
#[test]
fn an_early_snapshot_of_format_1_opens_whole() {
    let text = include_str!("early_snapshots.json");
    let evidence = Evidence::parse(text).unwrap();
    let rewritten = evidence.to_lines().unwrap();
    assert_eq!(rewritten.lines().count(), 4);
    for (old, new) in text.lines().zip(rewritten.lines()) {
        assert!(is_within(&serde_json::from_str(old).unwrap(), &serde_json::from_str(new).unwrap()), "{new}");
    }
    let report = judge(evidence.records);
    assert_eq!(
        (blamed(&report.findings), report.complete),
        (vec![(Kind::MismatchedCollective, vec![1])], true)
    );
}
