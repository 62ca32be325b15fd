# shellcheck shell=bash
# Maven's plugins come from the host's local repository.

# Java takes the home folder from the account, and not from HOME.
export MAVEN_OPTS=-Duser.home=$HOME

before() {
  local version
  version=$(dpkg-query --show --showformat '${source:Upstream-Version}' libmaven-compiler-plugin-java)
  mkdir -p src/main/java
  cat >pom.xml <<END
<project>
  <modelVersion>4.0.0</modelVersion><groupId>test</groupId><artifactId>app</artifactId><version>1</version>
  <properties><maven.compiler.source>8</maven.compiler.source><maven.compiler.target>8</maven.compiler.target></properties>
  <build><plugins><plugin>
    <artifactId>maven-compiler-plugin</artifactId><version>$version</version>
  </plugin></plugins></build>
</project>
END
  echo 'class App { public static void main(String[] words) { System.out.println("one"); } }' >src/main/java/App.java
  quietly mvn --batch-mode org.apache.maven.plugins:maven-compiler-plugin:compile
  go_offline
}

work() {
  sed --in-place s/one/two/ src/main/java/App.java
  quietly mvn --batch-mode org.apache.maven.plugins:maven-compiler-plugin:compile
}

after() {
  java -classpath target/classes App
}
