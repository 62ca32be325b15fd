//! The allowlist of git's settings, by the kind of their values.
//!
//! It has nothing that carries credentials, signs, watches files or waits for a person, as editors and pagers do. Each
//! list is split at white space, is in lower case, and has `*` for any text.

use vmtool_base::names::wildcard_matches;

/// What a setting's value is, which decides how it is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
    /// A name or an e-mail address, which every commit makes public.
    Identity,
    Plain,
    Path,
    /// A command that git runs without being asked to.
    Command,
    Alias,
}

const IDENTITY: &str = "user.name user.email author.name author.email committer.name committer.email";
const PATHS: &str = "blame.ignorerevsfile commit.template core.hookspath diff.orderfile init.templatedir mailmap.file";
const COMMANDS: &str = "diff.*.textconv merge.*.driver";

const PLAIN: &str = "
    add.* advice.* am.* apply.* blame.* branch.* checkout.* clean.* clone.* color.* column.* commitgraph.* feature.*
    fetch.* fsck.* gc.* grep.* i18n.* index.* init.* log.* notes.* pack.* pretty.* protocol.* pull.* push.* rebase.*
    repack.* rerere.* revert.* showbranch.* sparse.* stash.* status.* transfer.* versionsort.* worktree.*
    commit.cleanup commit.status commit.verbose help.autocorrect mailmap.blob remote.pushdefault tag.sort
    user.useconfigonly
    remote.*.fetch remote.*.push remote.*.prune remote.*.prunetags remote.*.tagopt remote.*.followremotehead
    submodule.recurse submodule.fetchjobs submodule.propagatebranches maintenance.auto maintenance.strategy
    core.abbrev core.autocrlf core.bigfilethreshold core.checkroundtripencoding core.checkstat core.comment*
    core.*compression core.commitgraph core.eol core.filemode core.ignorecase core.logallrefupdates core.multipackindex
    core.notesref core.precomposeunicode core.preloadindex core.quotepath core.safecrlf core.symlinks core.trustctime
    core.untrackedcache core.warnambiguousrefs core.whitespace
    diff.algorithm diff.autorefreshindex diff.colormoved* diff.context diff.dirstat diff.*prefix diff.ignoresubmodules
    diff.indentheuristic diff.interhunkcontext diff.relative diff.rename* diff.stat*width diff.submodule
    diff.suppressblankempty diff.*wordregex diff.wserrorhighlight diff.*.algorithm diff.*.binary diff.*funcname
    merge.autostash merge.branchdesc merge.conflictstyle merge.defaulttoupstream merge.directoryrenames merge.ff
    merge.log merge.rename* merge.renormalize merge.stat merge.suppressdest merge.verbosity merge.*.name
    merge.*.recursive
    format.cc format.coverletter format.notes format.numbered format.pretty format.signoff format.subjectprefix
    format.suffix format.thread format.to format.useautobase
    trailer.separators trailer.*where trailer.*ifexists trailer.*ifmissing trailer.*.key
    http.lowspeed* http.maxrequests http.postbuffer http.version
    lfs.concurrenttransfers lfs.fetch* lfs.locksverify lfs.prune* lfs.skipdownloaderrors";

/// The settings that [`PLAIN`] would match, but that sign, run a program, name a file, or go to a server as free text.
const EXCEPTIONS: &str = "
    *.skiplist fetch.bundleuri gc.recentobjectshook gc.repackfilterto log.showsignature push.gpgsign push.pushoption";

/// Returns the kind of the setting `key`, or `None` if the guest does not get it.
pub fn kind_of(key: &str) -> Option<ValueKind> {
    let is_in = |list: &str| list.split_whitespace().any(|pattern| wildcard_matches(pattern, key));
    if key.starts_with("alias.") {
        Some(ValueKind::Alias)
    } else if is_in(IDENTITY) {
        Some(ValueKind::Identity)
    } else if is_in(PATHS) {
        Some(ValueKind::Path)
    } else if is_in(COMMANDS) {
        Some(ValueKind::Command)
    } else {
        (is_in(PLAIN) && !is_in(EXCEPTIONS)).then_some(ValueKind::Plain)
    }
}
