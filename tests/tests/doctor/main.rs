//! `rucx doctor`, `snapshot`, `top` and the watchdog on real jobs, with nothing mounted.

/// Runs each of the functions under each of the MPIs, as the test `<mpi>::<function>`.
macro_rules! under_each {
    ([$($name:ident: $mpi:ident),*] $tests:tt) => {$(
        mod $name {
            under_each!(@tests $mpi $tests);
        }
    )*};
    (@tests $mpi:ident [$($test:ident),* $(,)?]) => {$(
        #[test]
        fn $test() {
            if rucx_tests::Mpi::$mpi.is_available() {
                super::$test(rucx_tests::Mpi::$mpi);
            }
        }
    )*};
}

mod collectives;
mod hosts;
mod messages;
mod pace;
mod python;
mod stacks;
mod unattended;

use rucx_tests::Transport::Shm;
use rucx_tests::{Diagnosis, Host, Job, Mpi, Watched};

/// Starts a case of `hangs.c`.
fn hang(job: Job, mpi: Mpi, case: &str, ranks: usize) -> Watched {
    Watched::launch(job.env("HANG", case), mpi, "hangs", ranks)
}

fn job(mpi: Mpi, host: &Host) -> Job<'_> {
    Job::new(mpi, Shm).on(host)
}

/// Waits until the job has got into its trouble. The first finding must be the right one, and stand alone.
#[track_caller]
fn finding(host: &Host, arguments: &[&str], kind: &str, ranks: &[u64]) -> Diagnosis {
    let diagnosis = Diagnosis::once(|| host.rucx(), arguments, |it| !it.findings().is_empty());
    assert_eq!(diagnosis.findings(), [(kind, ranks.into())], "{diagnosis}");
    diagnosis
}

/// Waits for a note of this kind. There must be no finding meanwhile.
#[track_caller]
fn note(host: &Host, kind: &str, ranks: &[u64]) -> Diagnosis {
    let diagnosis =
        Diagnosis::once(|| host.rucx(), &[], |it| it.note(kind).is_some() || !it.findings().is_empty());
    assert_eq!((diagnosis.findings(), diagnosis.note(kind)), (vec![], Some(ranks.into())), "{diagnosis}");
    diagnosis
}
