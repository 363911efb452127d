//! Unmodified MPI and OpenSHMEM programs on rucx. [`Job::run`] proves who served each of them, and over what.

use std::time::Duration;

use rucx_tests::Transport::{Shm, Tcp};
use rucx_tests::{Finished, Host, Job, Mpi, Transport, peers, scratch};

/// The modules of mpi4py's suite that communicate most.
const MPI4PY_MODULES: &str = "test_p2p_buf test_p2p_buf_matched test_p2p_obj test_p2p_obj_matched test_request \
    test_msgzero test_cco_buf test_cco_obj test_cco_vec test_cco_nb_buf test_rma test_rma_nb test_win test_threads";

fn mpi4py_subset(mpi: Mpi, transport: Transport, ranks: usize) {
    let mut program = vec!["python", "main.py"];
    let mut expected = "Ran 582 tests";
    if mpi == Mpi::OpenMpi4 {
        // Open MPI 4 crashes on UCX too when it frees this test's window.
        program.extend(["-x", "*TestWinCreateDynamic*.testAttachDetach"]);
        expected = "Ran 580 tests";
    }
    program.extend(MPI4PY_MODULES.split_whitespace());
    let job = Job::new(mpi, transport).ranks(ranks).limit(Duration::from_secs(540));
    let finished = job.directory(peers().join("mpi4py/test")).run(program);
    assert_eq!(finished.stderr.matches(expected).count(), ranks, "{finished}");
}

/// Runs `tests/programs/<name>.c`, which checks its own data, as `job`.
fn run_program(mpi: Mpi, name: &str, job: Job) -> Finished {
    let folder = scratch();
    let finished = job.run([mpi.compile(name, folder.path())]);
    assert!(finished.stdout.contains(&format!("{name}: ok")), "{finished}");
    finished
}

/// Defines a test that is left out where its MPI is not installed.
macro_rules! on {
    ($mpi:expr, $name:ident, $body:expr) => {
        #[test]
        fn $name() {
            if $mpi.is_available() {
                $body;
            }
        }
    };
}

/// Defines a module of the tests that every MPI must pass.
macro_rules! suite {
    ($($name:ident: $mpi:ident, $transport:ident, $ranks:literal;)*) => {$(
        mod $name {
            use super::*;
            const MPI: Mpi = Mpi::$mpi;

            fn job() -> Job<'static> {
                Job::new(MPI, $transport).ranks($ranks)
            }

            on!(MPI, mpi4py, mpi4py_subset(MPI, $transport, $ranks));
            on!(MPI, wildcard_receives, run_program(MPI, "ring", job()));
            on!(MPI, large_derived_types, run_program(MPI, "derived_types", job()));
            // Or Open MPI would keep allocated windows to itself.
            on!(MPI, large_accumulates, run_program(MPI, "accumulate", job().env("OMPI_MCA_osc", "ucx")));
        }
    )*};
}

suite! {
    mpich4_shm: Mpich4, Shm, 2;
    mpich4_tcp: Mpich4, Tcp, 2;
    mpich4_shm_4_ranks: Mpich4, Shm, 4;
    mpich4_tcp_4_ranks: Mpich4, Tcp, 4;
    openmpi4_shm: OpenMpi4, Shm, 2;
    openmpi4_tcp: OpenMpi4, Tcp, 2;
    mpich5_shm: Mpich5, Shm, 2;
    mpich5_tcp: Mpich5, Tcp, 2;
    openmpi5_shm: OpenMpi5, Shm, 2;
    openmpi5_tcp: OpenMpi5, Tcp, 2;
}

mod openshmem {
    use super::*;

    fn run(mpi: Mpi, transport: Transport) {
        let folder = scratch();
        let program = mpi.compile_openshmem("openshmem", folder.path());
        let finished = Job::new(mpi, transport).openshmem().ranks(3).run([program]);
        assert!(finished.stdout.contains("openshmem: ok"), "{finished}");
    }

    on!(Mpi::OpenMpi4, openmpi4_shm, run(Mpi::OpenMpi4, Shm));
    on!(Mpi::OpenMpi4, openmpi4_tcp, run(Mpi::OpenMpi4, Tcp));
    on!(Mpi::OpenMpi5, openmpi5_shm, run(Mpi::OpenMpi5, Shm));
    on!(Mpi::OpenMpi5, openmpi5_tcp, run(Mpi::OpenMpi5, Tcp));
}

/// `mpiexec -n 2 rucx run ./app`, with no flag and no variable.
mod with_defaults {
    use super::*;

    fn chooses_rucx(mpi: Mpi) {
        run_program(mpi, "ring", Job::new(mpi, Shm).with_defaults());
    }

    fn chooses_rucx_and_shares_windows(mpi: Mpi) {
        let finished = run_program(mpi, "shared_window", Job::new(mpi, Shm).with_defaults());
        assert!(finished.stdout.contains("with 2 ranks"), "{finished}");
    }

    /// Open MPI 4's `osc/ucx`, which Debian turns off, gets these wrong.
    fn keeps_atomics_right(mpi: Mpi) {
        run_program(mpi, "odd_atomics", Job::new(mpi, Shm).with_defaults());
    }

    on!(Mpi::OpenMpi4, openmpi4_atomics, keeps_atomics_right(Mpi::OpenMpi4));
    on!(Mpi::OpenMpi5, openmpi5_atomics, keeps_atomics_right(Mpi::OpenMpi5));
    on!(Mpi::Mpich4, mpich4, chooses_rucx(Mpi::Mpich4));
    on!(Mpi::OpenMpi4, openmpi4, chooses_rucx_and_shares_windows(Mpi::OpenMpi4));
    on!(Mpi::OpenMpi5, openmpi5, chooses_rucx_and_shares_windows(Mpi::OpenMpi5));

    /// Nothing asks for TCP: shared memory is allowed, and found to be out of reach.
    #[test]
    fn mpich4_across_two_network_namespaces() {
        let hosts = Host::pair();
        let received = || {
            let table = rucx_tests::run(hosts[1].command("cat").arg("/proc/self/net/dev"));
            let (_, counters) = table.split_once(&format!("{}:", Host::DEVICE)).unwrap();
            counters.split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        run_program(Mpi::Mpich4, "ring", Job::new(Mpi::Mpich4, Tcp).with_defaults().across(&hosts));
        assert!(received() > 16 << 20, "the largest message did not cross the cable");
    }
}

/// The launcher starts these, with its own environment. Debian's MPICH cannot spawn over UCX at all.
mod spawned_children {
    use super::*;

    fn run_on_rucx(mpi: Mpi, job: Job) {
        let folder = scratch();
        mpi.compile("spawn", folder.path());
        let finished = job.spawning(3).directory(folder.path().into()).run(["./spawn"]);
        assert!(finished.stdout.contains("spawn: ok"), "{finished}");
    }

    /// The other MPIs end the job or hang, on UCX too.
    fn is_told_of_a_missing_program(mpi: Mpi) {
        let folder = scratch();
        let program = mpi.compile("spawn", folder.path());
        let mut job = Job::new(mpi, Shm).with_defaults().ranks(1).spawn([program, "missing".into()]);
        job.process.wait_for_output("spawn: refused");
    }

    on!(Mpi::OpenMpi5, openmpi5_missing, is_told_of_a_missing_program(Mpi::OpenMpi5));
    on!(Mpi::OpenMpi4, openmpi4, run_on_rucx(Mpi::OpenMpi4, Job::new(Mpi::OpenMpi4, Shm).with_defaults()));
    on!(Mpi::OpenMpi5, openmpi5, run_on_rucx(Mpi::OpenMpi5, Job::new(Mpi::OpenMpi5, Shm).with_defaults()));
    on!(Mpi::Mpich5, mpich5, run_on_rucx(Mpi::Mpich5, Job::new(Mpi::Mpich5, Shm)));
}

/// The proof that the other tests rest on must fail when rucx is loaded but another transport does the work.
#[test]
#[should_panic(expected = "expected 2 processes on Shm")]
fn a_users_choice_of_another_transport_is_kept_and_noticed() {
    let job = Job::new(Mpi::OpenMpi4, Shm).env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self,vader");
    run_program(Mpi::OpenMpi4, "ring", job);
}
