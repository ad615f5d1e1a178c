const assert = require('node:assert/strict')
const { after, before, test } = require('node:test')
const { CommandExitError, InvalidArgumentError, NotFoundError, Sandbox, TimeoutError } = require('e2b')
const { stdout, until } = require('./common.cjs')

let box
before(async () => (box = await Sandbox.create({ envs: { FROM_CREATE: '1', BOTH: 'create' } })))
after(() => box.kill())

test("a command has the SDK's defaults or its own settings", async () => {
  const script = 'echo "$(id -un) $PWD $FROM_CREATE $BOTH"'
  assert.equal(await stdout(box, script), 'user /home/user 1 create\n')
  assert.equal(await stdout(box, script, { user: 'root', cwd: '/tmp', envs: { BOTH: 'own' } }), 'root /tmp 1 own\n')
})

test('output arrives whole and apart', async () => {
  let [out, err] = ['', '']
  const [onStdout, onStderr] = [(text) => (out += text), (text) => (err += text)]
  const result = await box.commands.run('seq 50000; echo größe >&2', { onStdout, onStderr })
  assert.equal(out, Array.from({ length: 50000 }, (_, n) => `${n + 1}\n`).join(''))
  assert.deepEqual([result.stdout, result.stderr, err, result.exitCode], [out, 'größe\n', 'größe\n', 0])
})

test('failures and timeouts throw', async () => {
  await assert.rejects(box.commands.run('echo err >&2; exit 3'), { exitCode: 3, stderr: 'err\n' })
  await assert.rejects(box.commands.run('true', { cwd: '/missing' }), InvalidArgumentError)
  await assert.rejects(box.commands.run('sleep 600', { timeoutMs: 1000 }), TimeoutError)
})

test('a background command is listed and killed', async () => {
  const handle = await box.commands.run('sleep 601', { background: true, cwd: '/tmp' })
  const listed = async () => (await box.commands.list()).find(({ pid }) => pid === handle.pid)
  const { cmd, args, cwd } = await listed()
  assert.deepEqual([cmd, args.at(-1), cwd], ['/bin/bash', 'sleep 601', '/tmp'])
  assert.equal(await handle.kill(), true)
  await assert.rejects(handle.wait(), CommandExitError)
  assert.equal(await listed(), undefined)
  assert.equal(await box.commands.kill(handle.pid), false)
})

test('stdin is sent, streamed and closed', async () => {
  const handle = await box.commands.run('cat', { background: true, stdin: true })
  await handle.sendStdin('one ')
  const stream = box.commands.streamInput(handle.pid)
  await stream.send('two')
  await stream.close()
  await handle.closeStdin()
  assert.equal((await handle.wait()).stdout, 'one two')
})

test('another client reattaches to a command', async () => {
  const handle = await box.commands.run('read a; echo "got $a"', { background: true, stdin: true })
  await handle.disconnect()
  const other = await Sandbox.connect(box.sandboxId)
  const again = await other.commands.connect(handle.pid)
  await other.commands.sendStdin(handle.pid, 'it\n')
  assert.equal((await again.wait()).stdout, 'got it\n')
  await assert.rejects(other.commands.connect(999999), NotFoundError)
})

test('a terminal is typed into, resized, reattached and killed', async () => {
  let screen = ''
  const onData = (data) => (screen += Buffer.from(data))
  const first = await box.pty.create({ rows: 24, cols: 80, onData })
  await box.pty.sendInput(first.pid, Buffer.from('stty size\n'))
  await until(() => screen.includes('24 80\r\n'))
  await first.disconnect()
  const again = await box.pty.connect(first.pid, { onData })
  await box.pty.resize(first.pid, { rows: 30, cols: 100 })
  await box.pty.sendInput(first.pid, Buffer.from('stty size\n'))
  await until(() => screen.includes('30 100\r\n'))
  assert.equal(await box.pty.kill(first.pid), true)
  await assert.rejects(again.wait(), CommandExitError)
})
