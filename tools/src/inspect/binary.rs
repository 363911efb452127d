//! A program or a library: its symbols, its unwind tables and its debug information.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::rc::Rc;

use addr2line::Loader;
use framehop::ExplicitModuleSectionInfo;
use object::{Object, ObjectSection, ObjectSymbol, ReadCache, ReadRef};
use rucx_ucs::tree::snapshot::Frame;

/// How the names begin of the libraries that are not the user's business.
const INTERNAL: [&str; 19] = [
    "libmpi",
    "libopen-pal",
    "libopen-rte",
    "mca_",
    "libmca_",
    "libpmi",
    "libevent",
    "libhwloc",
    "liboshmem",
    "MPI.",
    "libucp",
    "libucs",
    "libuct",
    "librucx",
    "libc.so",
    "libc-",
    "libpthread",
    "ld-",
    "[vdso]",
];

pub type Bytes = Rc<[u8]>;

pub struct Symbol {
    pub name: String,
    pub addresses: Range<u64>,
}

/// Addresses are the file's own, before the loader has moved it.
pub struct Binary {
    pub name: String,
    /// What to add to an offset in the file to get the address of the code there.
    pub code_shift: u64,
    pub unwind_tables: ExplicitModuleSectionInfo<Bytes>,
    /// By address.
    symbols: Vec<Symbol>,
    /// It stays open, so that it can be read after the process has ended.
    file: Option<File>,
    detached_debug_file: Option<PathBuf>,
    debug_information: OnceCell<Option<Loader>>,
}

impl Binary {
    pub fn open(name: String, file: File) -> Option<Binary> {
        let binary = Binary::parse(name, &ReadCache::new(&file))?;
        Some(Binary { file: Some(file), ..binary })
    }

    pub fn parse<'a>(name: String, data: impl ReadRef<'a>) -> Option<Binary> {
        let elf = object::File::parse(data).ok()?;
        let contents = |name| Some(Bytes::from(elf.section_by_name(name)?.data().ok()?));
        let span = |start: u64, size| start..start.saturating_add(size);
        let range = |name| elf.section_by_name(name).map(|section| span(section.address(), section.size()));
        let text = elf.section_by_name(".text")?;
        let defined = elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| symbol.is_definition());
        let mut symbols: Vec<_> = defined
            .filter_map(|symbol| {
                let addresses = span(symbol.address(), symbol.size());
                Some(Symbol { name: symbol.name().ok().filter(|_| !addresses.is_empty())?.into(), addresses })
            })
            .collect();
        // Of several names for one function, the last is used. That is the one with the fewest underscores in front.
        symbols.sort_by_cached_key(|symbol| {
            let underscores = symbol.name.bytes().take_while(|byte| *byte == b'_').count();
            (symbol.addresses.start, usize::MAX - underscores)
        });
        let build_id = elf.build_id().ok().flatten().and_then(<[u8]>::split_first);
        let detached_debug_file = build_id.map(|(first, rest)| {
            let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
            PathBuf::from(format!("/usr/lib/debug/.build-id/{first:02x}/{rest}.debug"))
        });
        Some(Binary {
            name,
            code_shift: text.address().wrapping_sub(text.file_range()?.0),
            unwind_tables: ExplicitModuleSectionInfo {
                text_svma: range(".text"),
                got_svma: range(".got"),
                eh_frame_svma: range(".eh_frame"),
                eh_frame: contents(".eh_frame"),
                eh_frame_hdr_svma: range(".eh_frame_hdr"),
                eh_frame_hdr: contents(".eh_frame_hdr"),
                ..ExplicitModuleSectionInfo::default()
            },
            symbols,
            file: None,
            detached_debug_file,
            debug_information: OnceCell::new(),
        })
    }

    pub fn is_internal(&self) -> bool {
        self.is_python() || INTERNAL.iter().any(|start| self.name.starts_with(start))
    }

    pub fn is_python(&self) -> bool {
        is_python(&self.name)
    }

    pub fn symbol_at(&self, address: u64) -> Option<&str> {
        let after = self.symbols.partition_point(|symbol| symbol.addresses.start <= address);
        self.symbols[..after]
            .last()
            .filter(|symbol| symbol.addresses.contains(&address))
            .map(|symbol| &*symbol.name)
    }

    pub fn symbol_named(&self, name: &str) -> Option<&Symbol> {
        self.symbols.iter().find(|symbol| symbol.name == name)
    }

    /// The function at `address`, after those that were inlined into it there.
    pub fn frames_at(&self, address: u64) -> Vec<Frame> {
        let function = match self.symbol_at(address) {
            Some(name) => addr2line::demangle_auto(name.into(), None).into_owned(),
            None => format!("{address:#x}"),
        };
        let (module, is_internal) = (Some(self.name.clone()), self.is_internal());
        let bare = Frame { function, module, is_internal, ..Frame::default() };
        let mut frames = Vec::new();
        if let Some(mut found) = self.debug_information().and_then(|loader| loader.find_frames(address).ok())
        {
            while let Ok(Some(frame)) = found.next() {
                let name = frame.function.as_ref().and_then(|function| function.demangle().ok());
                frames.push(Frame {
                    function: name.map_or_else(|| bare.function.clone(), Cow::into_owned),
                    file: frame.location.as_ref().and_then(|location| location.file).map(String::from),
                    line: frame.location.and_then(|location| location.line),
                    ..bare.clone()
                });
            }
        }
        if frames.is_empty() { vec![bare] } else { frames }
    }

    /// That of the internal libraries would take long to read, for frames that are seldom shown.
    fn debug_information(&self) -> Option<&Loader> {
        let load = || {
            let own =
                format!("/proc/self/fd/{}", self.file.as_ref().filter(|_| !self.is_internal())?.as_raw_fd());
            Loader::new(self.detached_debug_file.clone().filter(|file| file.exists()).unwrap_or(own.into()))
                .ok()
        };
        self.debug_information.get_or_init(load).as_ref()
    }
}

fn is_python(name: &str) -> bool {
    let version = name.trim_start_matches("lib").strip_prefix("python");
    version.is_some_and(|version| version.bytes().next().is_none_or(|first| first.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_program_is_not_python_for_the_start_of_its_name() {
        let names = ["python", "python3.11", "libpython3.12.so.1.0", "python_bridge"];
        assert_eq!(names.map(super::is_python), [true, true, true, false]);
    }
}
