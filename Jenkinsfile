// Verifies the suites on each target, in two shards, and judges the whole. docs/automation.md explains it.
// The agents need `crosskern` on the PATH, and the toolchains (`crosskern doctor`).
pipeline {
    agent none
    options {
        timeout(time: 2, unit: 'HOURS')
    }
    parameters {
        string(name: 'SUITES', defaultValue: 'examples', description: 'A suite, or a folder of suites')
    }
    environment {
        SUITES = "${params.SUITES}"
    }
    stages {
        stage('Verify') {
            matrix {
                agent { label 'crosskern' }
                axes {
                    axis {
                        name 'TARGET'
                        values 'generic', 'x86-avx2', 'armv7-neon', 'aarch64-neon', 'aarch64-dotprod', 'aarch64-i8mm', 'hexagon-hvx', 'riscv64-rvv', 'wasm-simd128', 'cortex-m0', 'cortex-m4', 'cortex-m55'
                    }
                    axis {
                        name 'SHARD'
                        values '1', '2'
                    }
                }
                stages {
                    stage('Shard') {
                        steps {
                            sh 'rm -rf shards'
                            // A shard that fails marks the build, and its report still goes on to be merged.
                            catchError(buildResult: 'FAILURE', stageResult: 'FAILURE', catchInterruptions: false) {
                                sh 'crosskern verify "$SUITES" -t "$TARGET" --shard "$SHARD/2" -j 2 --json "shards/$TARGET-$SHARD.json"'
                            }
                            stash name: "${TARGET}-${SHARD}", includes: "shards/${TARGET}-${SHARD}.json"
                        }
                    }
                }
            }
        }
        stage('Merge') {
            agent { label 'crosskern' }
            steps {
                sh 'rm -rf shards reports'
                script {
                    for (target in ['generic', 'x86-avx2', 'armv7-neon', 'aarch64-neon', 'aarch64-dotprod', 'aarch64-i8mm', 'hexagon-hvx', 'riscv64-rvv', 'wasm-simd128', 'cortex-m0', 'cortex-m4', 'cortex-m55']) {
                        for (shard in ['1', '2']) {
                            unstash "${target}-${shard}"
                        }
                    }
                }
                sh 'crosskern merge shards/*.json --junit reports/junit.xml --json reports/results.json --html reports/results.html'
            }
            post {
                always {
                    archiveArtifacts artifacts: 'shards/*.json, reports/*', allowEmptyArchive: true
                    junit 'reports/junit.xml'
                }
            }
        }
    }
}
