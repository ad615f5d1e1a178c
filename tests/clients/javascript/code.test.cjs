const assert = require('node:assert/strict')
const { test } = require('node:test')
const { NotFoundError, Sandbox } = require('@e2b/code-interpreter')
require('./common.cjs')

test('cells keep their state, in contexts of their own', async (t) => {
  const box = await Sandbox.create({ requestTimeoutMs: 240_000 })
  t.after(() => box.kill())
  const streamed = []
  const first = await box.runCode('x = 1; print("größe"); [x + 1]', { onStdout: ({ line }) => streamed.push(line) })
  assert.deepEqual([first.text, first.results[0].json, first.executionCount], ['[2]', [2], 1])
  assert.equal(streamed.join(''), 'größe\n')
  assert.equal((await box.runCode('x / 0')).error.name, 'ZeroDivisionError')

  const context = await box.createCodeContext({ language: 'bash', cwd: '/tmp' })
  const shell = await box.runCode('echo $PWD $A', { context, envs: { A: 'b' } })
  assert.equal(shell.logs.stdout.join(''), '/tmp b\n')
  await box.restartCodeContext(context)
  assert.deepEqual((await box.listCodeContexts()).map(({ language }) => language), ['python', 'bash'])
  await box.removeCodeContext(context)
  await assert.rejects(box.runCode('true', { context }), NotFoundError)
})
