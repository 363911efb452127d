//! Our headers against those that UCX installs: the same names, values, layouts and prototypes.
//!
//! The questions are drawn from UCX's headers. Whatever UCP has and ours lacks fails to compile. Of UCT, UCS and UCM
//! rucx has only a part, and is asked about that.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex_lite::Regex;
use rucx_tests::{conda_environment, prefix, run, scratch};

const HEADERS: [&str; 6] = [
    "ucp/api/ucp.h",
    "uct/api/uct.h",
    "uct/api/version.h",
    "ucm/api/ucm.h",
    "ucs/debug/log_def.h",
    "ucs/memory/memtype_cache.h",
];
const CONSTANTS: &str = r"UC[PTSM]_\w+";
const TYPES: &str = r"uc[ptsm]_\w+";
/// UCP's own names, and those of UCS that it uses. We must have all of these.
const WHOLE: &str = concat!(
    r"\b(UCP_\w+|UCS_(?:OK|INPROGRESS|CPU_SETSIZE|(?:ERR|THREAD_MODE|MEMORY_TYPE|CONFIG_PRINT)_\w+)|",
    r"ucp_\w+|ucs_(?:status|status_ptr|thread_mode|memory_type|sock_addr|cpu_set|config_print_flags)(?:_t)?)\b",
);
/// What `uct_md_query_v2` takes. UCX does not install its header.
const SECOND_VERSION: &str = "UCT_MD_ATTR_FIELD_|uct_md_query_v2";
const MACRO_CALLS: [&str; 8] = [
    "ucp_dt_make_contig(24)",
    "ucp_dt_make_iov()",
    "UCP_VERSION(1, 9)",
    "UCS_BIT(40)",
    "UCS_MASK(40)",
    "UCS_STATUS_IS_ERR(UCS_INPROGRESS) * 2 + UCS_STATUS_IS_ERR(UCS_ERR_BUSY)",
    "UCS_IS_LINK_ERROR(-40) * 2 + UCS_IS_ENDPOINT_ERROR(UCS_ERR_ENDPOINT_TIMEOUT)",
    "({ ucs_cpu_set_t set; UCS_CPU_ZERO(&set); UCS_CPU_SET(70, &set); set.ucs_bits[1]; })",
];

/// A folder that holds `ucp/api/ucp.h`.
struct Headers(PathBuf);

impl Headers {
    fn ours() -> Headers {
        Headers(prefix().join("lib/rucx/include"))
    }

    fn ucx_1_22() -> Option<Headers> {
        conda_environment("openmpi").map(|environment| Headers(environment.join("include")))
    }

    fn compiler(&self, folder: &Path, source: &str) -> Command {
        let includes = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
        fs::write(folder.join("probe.c"), includes + source).unwrap();
        let mut compiler = Command::new("cc");
        compiler.current_dir(folder).arg("-I").arg(&self.0).args(["-Wno-deprecated-declarations", "probe.c"]);
        compiler
    }

    /// The preprocessed header without the system's, split into its macros and its declarations.
    fn read(&self) -> (String, String) {
        let (mut macros, mut code, mut is_ucx) = (String::new(), String::new(), false);
        for line in run(self.compiler(scratch().path(), "").args(["-E", "-dD"])).lines() {
            if line.starts_with("# ") {
                is_ucx = ["/ucp/", "/uct/", "/ucs/", "/ucm/"].iter().any(|folder| line.contains(folder));
            } else if is_ucx {
                *(if line.starts_with('#') { &mut macros } else { &mut code }) += &format!("{line}\n");
            }
        }
        (macros, without(r"__attribute__ *\(\(.*\)\)", &code))
    }

    /// Expressions for every constant, the size of every type, and the place and size of every field.
    fn questions(&self) -> BTreeSet<String> {
        let (macros, code) = self.read();
        let mut questions = captures(&format!(r"\b({CONSTANTS})\b"), &code);
        questions.extend(captures(&format!(r"(?m)^#define ({CONSTANTS}) +[A-Z\d(]"), &macros));
        for declaration in statements(&code) {
            let Some((head, rest)) = declaration.split_once('{') else { continue };
            let (body, alias) = rest.rsplit_once('}').unwrap();
            let tagged = head.trim().trim_start_matches("typedef ");
            for name in [tagged, alias.trim()] {
                if !captures(&format!(r"^(?:\w+ +)?({TYPES})$"), name).is_empty() {
                    questions.insert(format!("sizeof({name})"));
                    for field in if head.contains("enum") { Vec::new() } else { fields(body) } {
                        questions.insert(format!("offsetof({name}, {field})"));
                        questions.insert(format!("sizeof((({name} *)0)->{field})"));
                    }
                }
            }
        }
        let aliases = captures(r"\b(ucp_\w+_[th])\b", &code);
        questions.extend(aliases.iter().map(|alias| format!("sizeof({alias} *)")));
        questions.extend(MACRO_CALLS.map(String::from));
        for pointer in [-101, -100, -1, 0, 4096] {
            let tests = ["UCS_PTR_IS_ERR", "UCS_PTR_IS_PTR", "UCS_PTR_STATUS"];
            // Nothing lies below the last status, so the two need not agree there on what is a request.
            let tests = if pointer < -100 { &tests[..1] } else { &tests };
            questions.extend(tests.iter().map(|test| format!("{test}(UCS_STATUS_PTR({pointer}))")));
        }
        questions
    }

    fn answers<'a>(&self, questions: &'a BTreeSet<String>) -> BTreeMap<&'a str, i64> {
        let folder = scratch();
        let prints: String =
            questions.iter().map(|question| format!("printf(\"%ld\\n\", (long)({question}));\n")).collect();
        run(&mut self.compiler(folder.path(), &format!("int main(void) {{\n{prints}}}")));
        let printed = run(&mut Command::new(folder.path().join("a.out")));
        questions.iter().map(String::as_str).zip(printed.lines().map(|line| line.parse().unwrap())).collect()
    }

    /// The declarations of functions and callback types, by name.
    fn prototypes(&self) -> BTreeMap<String, String> {
        let code = self.read().1;
        let named = |declaration: &str| {
            let name = captures(r"^[^{(]*(?:\(\*)?\b(uc[ptsm]_\w+)\)? *\([^{]*$", declaration).pop_first()?;
            Some((name, format!("{declaration};\n")))
        };
        statements(&code).into_iter().filter_map(named).collect()
    }
}

fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn without(pattern: &str, text: &str) -> String {
    Regex::new(pattern).unwrap().replace_all(text, "").into_owned()
}

/// What the outermost semicolons end. Function definitions are dropped.
fn statements(code: &str) -> Vec<&str> {
    let (mut statements, mut start, mut depth, mut in_function) = (Vec::new(), 0, 0, false);
    for (at, character) in code.char_indices() {
        match (character, depth) {
            ('{', 0) => (depth, in_function) = (1, code[..at].trim_end().ends_with(')')),
            ('{', _) => depth += 1,
            ('}', 1) if in_function => (depth, start) = (0, at + 1),
            ('}', _) => depth -= 1,
            (';', 0) => statements.push(code[std::mem::replace(&mut start, at + 1)..at].trim()),
            _ => {}
        }
    }
    statements
}

/// The fields of a struct's body, with those of an inner union as `outer.inner`.
fn fields(body: &str) -> Vec<String> {
    let name = |declarator: &str| {
        let name = captures(r"\(\*(\w+)\)", declarator).pop_first();
        name.or_else(|| captures(r"(\w+)\s*(?:\[[^\[]*\]|:[^{}]*)?$", declarator).pop_first())
            .expect(declarator)
    };
    let mut found = Vec::new();
    for field in statements(body) {
        found.push(name(field));
        if let Some((_, inner)) = field.rsplit_once('}').and_then(|(head, _)| head.split_once('{')) {
            found.extend(fields(inner).iter().map(|inner| format!("{}.{inner}", name(field))));
        }
    }
    found
}

/// The constant, macro or type that a question is about.
fn subject(question: &str) -> &str {
    Regex::new(r"(?i)\buc[ptsm]_\w+").unwrap().find(question).unwrap().as_str()
}

/// The questions that the two answer differently, each with our answer and theirs.
fn differences(theirs: &Headers) -> Vec<(String, i64, i64)> {
    let (mut questions, ours) = (theirs.questions(), Headers::ours().questions());
    let ours: BTreeSet<_> = ours.iter().map(|question| subject(question)).collect();
    let whole = Regex::new(WHOLE).unwrap();
    questions.retain(|question| whole.is_match(question) || ours.contains(subject(question)));
    for expected in [
        "UCP_FEATURE_TAG",
        "UCP_API_MAJOR",
        "offsetof(ucp_request_param_t, cb.recv)",
        "UCT_IFACE_FLAG_CONNECT_TO_EP",
        "offsetof(struct uct_iface_attr, cap.am.max_iov)",
        "offsetof(struct uct_md_attr, reg_cost)",
        "offsetof(struct ucs_log_component_config, name)",
        "UCM_EVENT_VM_UNMAPPED",
    ] {
        assert!(questions.contains(expected), "{expected} was not found in {}", theirs.0.display());
    }
    let (ours, theirs) = (Headers::ours().answers(&questions), theirs.answers(&questions));
    println!("{} values compared", questions.len());
    let differing = ours.iter().filter(|&(question, ours)| theirs[question] != *ours);
    differing.map(|(&question, &ours)| (question.to_owned(), ours, theirs[question])).collect()
}

#[test]
fn constants_and_layouts_are_those_of_ucx_1_22() {
    let Some(theirs) = Headers::ucx_1_22() else { return };
    assert_eq!(differences(&theirs), []);
    let constants = |headers: &Headers| {
        captures(&format!("(?m)^({CONSTANTS})$"), &Vec::from_iter(headers.questions()).join("\n"))
    };
    let mut only_ours = &constants(&Headers::ours()) - &constants(&theirs);
    only_ours.retain(|name| !Regex::new(SECOND_VERSION).unwrap().is_match(name));
    assert_eq!(only_ours, BTreeSet::new());
}

#[test]
fn the_systems_older_ucx_differs_only_by_what_was_added_since() {
    let may_grow =
        Regex::new(r"^sizeof\([^(]|_LAST$|^UCS_MEMORY_TYPE_UNKNOWN$|^UCP_API_|^UCT_(API|VERNO_)").unwrap();
    let mut differences = differences(&Headers("/usr/include".into()));
    differences.retain(|(question, ..)| question != "UCT_VERNO_PATCH");
    differences.retain(|(question, ours, theirs)| !(may_grow.is_match(question) && ours > theirs));
    assert_eq!(differences, []);
}

#[test]
fn functions_and_callbacks_are_those_of_ucx_1_22() {
    let Some(theirs) = Headers::ucx_1_22() else { return };
    let (mut ours, their_names) = (Headers::ours().prototypes(), theirs.prototypes().into_keys());
    assert!(ours.contains_key("ucp_tag_send_nbx") && ours.contains_key("ucp_send_callback_t"));
    assert!(ours.contains_key("uct_iface_query") && ours.contains_key("uct_ep_put_zcopy"));
    let lacking = their_names.filter(|name| name.starts_with("ucp_") && !ours.contains_key(name));
    assert_eq!(lacking.collect::<Vec<_>>(), [""; 0]);
    // The second is declared for an older form of the call too.
    ours.retain(|name, _| {
        !Regex::new(SECOND_VERSION).unwrap().is_match(name) && name != "ucs_memtype_cache_update"
    });
    // Each name is used first, so that one which UCX lacks fails to compile.
    let uses: String = ours.keys().map(|name| format!("typedef __typeof__({name}) *has_{name};\n")).collect();
    // C accepts a second declaration only if it is compatible with the first.
    let again: String = ours.into_values().collect();
    run(theirs.compiler(scratch().path(), &(uses + &again)).arg("-fsyntax-only"));
}
