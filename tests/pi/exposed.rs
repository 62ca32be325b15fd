//! The guest can read the host files that Pi hands the model, and no others.

use std::path::Path;

use serde_json::json;
use vmtool_tests::Project;

use crate::driver::{ALL_TOOLS, Pi, assert_fails, ok, project, text};

/// Returns the text of a skill's file. `extra` holds more lines for its front matter.
fn skill(name: &str, extra: &str) -> String {
    format!("---\nname: {name}\ndescription: A skill\n{extra}---\nUse it.\n")
}

#[test]
fn skills_docs_and_pasted_images_are_readable_but_not_their_neighbours() {
    let project = project();
    let [skills, loose] = ["home/.pi/agent/skills", "home/notes"].map(|name| project.outside(name));
    project.write(skills.join("whole/SKILL.md"), skill("whole", ""));
    project.write(skills.join("whole/scripts/run.sh"), "echo ran\n");
    project.write(skills.join("manual/SKILL.md"), skill("manual", "disable-model-invocation: true\n"));
    project.write(loose.join("single.md"), skill("single", ""));
    project.write(loose.join("diary.txt"), "private\n");
    let [pasted, other] =
        [1, 2].map(|n| project.outside(&format!("tmp/pi-clipboard-{n:08}-0000-4000-8000-000000000000.gif")));
    let log = project.outside("tmp/pi-bash-0123456789abcdef.log");
    for file in [&pasted, &other, &log] {
        project.write(file, b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;");
    }
    let single = loose.join("single.md");
    let mut pi = Pi::sandboxed(&project, &[&ALL_TOOLS[..], &["--skill", single.to_str().unwrap()]].concat());
    skills_are_read_only_and_come_without_their_neighbours(&mut pi, &skills, &loose);
    a_manual_skill_is_readable_once_the_user_invokes_it(&mut pi, &skills);
    the_docs_that_the_system_prompt_cites_are_readable(&project, &mut pi);
    a_pasted_image_is_readable(&mut pi, &pasted);
    a_path_that_the_guest_prints_is_not_exposed(&mut pi, &other, &log);
    pi.quit();
}

fn skills_are_read_only_and_come_without_their_neighbours(pi: &mut Pi, skills: &Path, loose: &Path) {
    let single = loose.join("single.md");
    assert_eq!(ok(pi.read(skills.join("whole/SKILL.md"))), skill("whole", ""));
    assert_eq!(ok(pi.bash(&format!("cd {}/whole && sh scripts/run.sh", skills.display()))), "ran\n");
    assert_eq!(ok(pi.read(&single)), skill("single", ""));
    assert_fails(pi.tool("write", json!({"path": single, "content": "x"})), "single.md");
    assert_fails(pi.read(loose.join("diary.txt")), "ENOENT");
    assert_fails(pi.read(skills.join("../settings.json")), "ENOENT");
}

fn a_manual_skill_is_readable_once_the_user_invokes_it(pi: &mut Pi, skills: &Path) {
    assert_fails(pi.read(skills.join("manual/SKILL.md")), "ENOENT");
    pi.prompt("/skill:manual");
    assert!(ok(pi.read(skills.join("manual/SKILL.md"))).ends_with("Use it.\n"));
}

fn the_docs_that_the_system_prompt_cites_are_readable(project: &Project, pi: &mut Pi) {
    let prompt = pi.seen()["model"]["systemPrompt"].as_str().unwrap().to_owned();
    let cited = |label: &str| prompt.split_once(label).unwrap().1.split_whitespace().next().unwrap().to_owned();
    let docs =
        [cited("Main documentation:"), cited("Additional docs:") + "/skills.md", cited("- Examples:") + "/README.md"];
    for file in docs {
        assert_eq!(ok(pi.read(&file)), project.read(&file));
    }
}

fn a_pasted_image_is_readable(pi: &mut Pi, pasted: &Path) {
    pi.prompt(&format!("What is in {}?", pasted.display()));
    assert_eq!(pi.read(pasted)["images"][0]["mimeType"], "image/gif");
}

fn a_path_that_the_guest_prints_is_not_exposed(pi: &mut Pi, other: &Path, log: &Path) {
    ok(pi.bash(&format!("echo '{}'; echo '[Full output: {}]'", other.display(), log.display())));
    assert_fails(pi.read(other), "ENOENT");
    assert_fails(pi.read(log), "ENOENT");
}

#[test]
fn the_logs_of_a_resumed_session_are_readable() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &[]);
    let finished = pi.bash("seq 3001")["details"]["fullOutputPath"].take();
    let by_user = pi.bang("seq 3002")["details"]["fullOutputPath"].take();
    let aborted = pi.step(json!({"tool": "bash", "args": {"command": "seq 3003; sleep 300"}, "abortAfter": "3003"}));
    let aborted = text(&aborted).split_once("Full output: ").unwrap().1.split_once(']').unwrap().0;
    let session = pi.session_file();
    pi.quit();

    let mut pi = Pi::sandboxed(&project, &["--session", &session]);
    assert_eq!(ok(pi.bang(&format!("tail -qn1 {finished} {by_user} {aborted}"))), "3001\n3002\n3003\n");
    pi.quit();
}
